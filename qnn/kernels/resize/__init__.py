"""Nearest and bilinear resizing."""
