"""Native code, written in Numba."""
