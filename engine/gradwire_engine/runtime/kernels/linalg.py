"""LAPACK, called by address on each of a batch of column-major float64 matrices, in place."""

import math

import numpy as np

from gradwire_engine.runtime.intrinsics import call, pointer
from gradwire_engine.runtime.native import OK, Pointer, kernel, native, operand, share

# Fortran takes every argument by address, so scratch holds these 32-bit words, and the pivots after them.
_SIZE, _COLUMNS, _INFO, _TRIANGLE, _NO, _PIVOTS = range(0, 24, 4)


@native
def _prepare(scratch: int, size: int, columns: int, lower: int) -> None:
    pointer(scratch + _SIZE, np.int32)[0], pointer(scratch + _COLUMNS, np.int32)[0] = size, columns
    pointer(scratch + _TRIANGLE, np.uint8)[0], pointer(scratch + _NO, np.uint8)[0] = (
        ord("L" if lower else "U"),
        ord("N"),
    )


@native
def _spoil_on_failure(scratch: int, result: int, count: int) -> None:
    if pointer(scratch + _INFO, np.int32)[0]:
        for k in range(count):
            pointer(result, np.float64)[k] = math.nan


@kernel
def solve(words: Pointer, bases: Pointer, chunk: int, scratch: int) -> int:
    """a, b | matrices, size, columns, dgesv or dtrtrs, triangular, lower, chunks"""
    size, columns = words[5], words[6]
    _prepare(scratch, size, columns, words[9])
    n, width, info, no = scratch + _SIZE, scratch + _COLUMNS, scratch + _INFO, scratch + _NO
    first, end = share(chunk, words[10], words[4])
    for k in range(first, end):
        a, b = operand(words, bases, 0) + 8 * k * size * size, operand(words, bases, 1) + 8 * k * size * columns
        if words[8]:
            call(words[7], (scratch + _TRIANGLE, no, no, n, width, a, n, b, n, info))
        else:
            call(words[7], (n, width, a, n, scratch + _PIVOTS, b, n, info))
        _spoil_on_failure(scratch, b, size * columns)
    return OK


@kernel
def cholesky(words: Pointer, bases: Pointer, chunk: int, scratch: int) -> int:
    """a | matrices, size, dpotrf, chunks"""
    size = words[3]
    _prepare(scratch, size, size, 1)
    first, end = share(chunk, words[5], words[2])
    for k in range(first, end):
        a = operand(words, bases, 0) + 8 * k * size * size
        call(words[4], (scratch + _TRIANGLE, scratch + _SIZE, a, scratch + _SIZE, scratch + _INFO))
        for column in range(size):
            for row in range(column):
                pointer(a, np.float64)[column * size + row] = 0
        _spoil_on_failure(scratch, a, size * size)
    return OK


@kernel
def determinant(words: Pointer, bases: Pointer, chunk: int, scratch: int) -> int:
    """value, sign, logarithm, a | matrices, size, dgetrf, chunks"""
    size, n, pivots = words[9], scratch + _SIZE, pointer(scratch + _PIVOTS, np.int32)
    _prepare(scratch, size, size, 0)
    first, end = share(chunk, words[11], words[8])
    for k in range(first, end):
        a = operand(words, bases, 3) + 8 * k * size * size
        if size:
            call(words[10], (n, n, a, n, scratch + _PIVOTS, scratch + _INFO))
        value, sign, logarithm = 1.0, 1.0, 0.0
        for row in range(size):
            factor = pointer(a, np.float64)[row * (size + 1)] * (1 if pivots[row] == row + 1 else -1)
            value, sign, logarithm = value * factor, sign * np.sign(factor), logarithm + np.log(abs(factor))
        if not 0 < abs(value) < math.inf:  # the product may have left the range only on the way
            value = sign * np.exp(logarithm)
        for index, result in enumerate((value, sign, logarithm)):
            pointer(operand(words, bases, index), np.float64)[k] = result
    return OK
