"""Winograd convolution, which on integers is exact."""
