"""Exact Winograd convolution."""
