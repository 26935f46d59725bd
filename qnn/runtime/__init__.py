"""The Python side of the extension: views of buffers, and the schedule of steps."""
