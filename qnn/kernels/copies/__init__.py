"""Kernels that move bytes."""
