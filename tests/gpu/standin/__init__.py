"""A strict stand-in for CuPy, over host memory, which counts what a real GPU would have to do."""
