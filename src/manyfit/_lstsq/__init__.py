"""Least squares from a layout's cross-products. Start with `driver.py`."""
