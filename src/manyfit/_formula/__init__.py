"""Formulas on pandas, Polars and Arrow tables."""
