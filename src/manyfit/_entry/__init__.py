"""The public functions: check the arguments, run the solver, wrap the result."""
