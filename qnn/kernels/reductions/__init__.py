"""Kernels that need a whole row before they can finish any of it."""
