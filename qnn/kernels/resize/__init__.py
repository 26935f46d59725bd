"""Resizing, resampling by filters and grids, and the fitting of camera frames."""
