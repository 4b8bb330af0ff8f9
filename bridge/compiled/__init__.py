"""Inner loops that numba compiles once, and that jobs then load without it."""
