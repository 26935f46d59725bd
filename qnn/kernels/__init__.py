"""The kernels, a folder for each family: packing in Python, steps in Cython, tiles in C."""
