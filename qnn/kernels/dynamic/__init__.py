"""Integer products whose inputs are quantized by ranges that are found at run time."""
