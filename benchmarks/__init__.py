"""Times manyfit beside other libraries in one run. See `python -m benchmarks --help`."""
