"""Algorithms on sparse matrices, which know nothing of tensors: reachability, colouring and Cholesky factorisation.

These modules load SciPy and compile numba functions, so import them only when they are needed.
"""
