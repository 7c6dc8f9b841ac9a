"""Compiled arithmetic on NumPy arrays, in numba. It needs no C compiler, and imports no torch."""
