"""Statistics from a solution, and the distributions that they need."""
