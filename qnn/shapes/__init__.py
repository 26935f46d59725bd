"""Arithmetic on shapes, for sizes that are known, unknown at load, or being planned."""
