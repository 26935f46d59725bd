"""Products with packed matrices: direct convolution and linear layers."""
