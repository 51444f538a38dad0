"""Where a fit's rows are. A layout only sums their products, at either precision."""
