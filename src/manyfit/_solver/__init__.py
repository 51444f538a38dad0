"""Rows in, summary out: the fast pass, its check, and the careful pass."""
