"""Dask arrays: chunks of the batch are mapped, and chunks of the rows are merged."""
