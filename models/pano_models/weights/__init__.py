"""Reading and writing weights: our own file, and the layouts that others published."""
