"""Kernels that call LAPACK, by address, on each of a batch of column-major float64 matrices. They work in place."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradwire_engine.runtime.intrinsics import call, memcpy, memset, pointer
from gradwire_engine.runtime.native import (
    OK,
    WORD_BYTES,
    Address,
    ArrayRef,
    FixedKernel,
    Pointer,
    chunk_range,
    locate,
    native,
)

# Fortran takes every argument by address, so the scratch memory holds these 32-bit values, and the pivots after them.
# They have LAPACK's names, except for _NO, the letter N, which says "not transposed" and "not a unit diagonal".
_N, _NRHS, _INFO, _UPLO, _NO, _IPIV = range(0, 24, 4)
_WORDS = 24  # A kernel that has no pivots keeps 64-bit values from here on.
_ITEMSIZE = 8
# At a norm below 1/2, this many terms of the exponential series reach the last bit. Each derivative takes one more.
_SERIES_TERMS = 14


@native
def _store_lapack_arguments(scratch: int, size: int, columns: int, lower: int) -> None:
    pointer(scratch + _N, np.int32)[0] = size
    pointer(scratch + _NRHS, np.int32)[0] = columns
    pointer(scratch + _UPLO, np.uint8)[0] = ord("L" if lower else "U")
    pointer(scratch + _NO, np.uint8)[0] = ord("N")


@native
def _fill_nan_on_failure(scratch: int, result: int, elements: int) -> None:
    if pointer(scratch + _INFO, np.int32)[0]:
        for k in range(elements):
            pointer(result, np.float64)[k] = math.nan


class SolveArgs(NamedTuple):
    a: ArrayRef
    b: ArrayRef
    matrices: int
    size: int
    columns: int
    routine: Address
    """LAPACK's dtrtrs if `a` is triangular, and otherwise its dgesv; or 0 to use plain loops."""
    triangular: bool
    lower: bool
    chunks: int


@native
def _solve_plainly(args: SolveArgs, a: Pointer, b: Pointer) -> bool:
    """Gaussian elimination with partial pivoting, and then substitution. Return False at a pivot of 0."""
    size, columns = args.size, args.columns
    for k in range(0 if args.triangular else size):
        best = k
        for row in range(k + 1, size):
            best = row if abs(a[k * size + row]) > abs(a[k * size + best]) else best
        for column in range(k, size + columns):
            x, start = (a, column * size) if column < size else (b, (column - size) * size)
            x[start + k], x[start + best] = x[start + best], x[start + k]
            for row in range(k + 1, size):
                x[start + row] = (
                    x[start + row] / x[start + k] if column == k else x[start + row] - a[k * size + row] * x[start + k]
                )
    is_lower = args.triangular and args.lower
    for step in range(size):
        k = step if is_lower else size - 1 - step
        first, end, pivot = k + 1 if is_lower else 0, size if is_lower else k, a[k * size + k]
        if pivot == 0:
            return False
        for start in range(0, columns * size, size):
            solved = b[start + k] = b[start + k] / pivot
            for row in range(first, end):
                b[start + row] -= solved * a[k * size + row]
    return True


@FixedKernel
def solve(args: SolveArgs, bases: Pointer, chunk: int, scratch: int) -> int:
    """Overwrite `b` with the solution of `a @ x = b`."""
    size, columns = args.size, args.columns
    _store_lapack_arguments(scratch, size, columns, args.lower)
    n, nrhs, info, no = scratch + _N, scratch + _NRHS, scratch + _INFO, scratch + _NO
    first, end = chunk_range(chunk, args.chunks, args.matrices)
    for k in range(first, end):
        a = locate(args.a, bases) + _ITEMSIZE * k * size * size
        b = locate(args.b, bases) + _ITEMSIZE * k * size * columns
        if not args.routine:
            is_regular = _solve_plainly(args, pointer(a, np.float64), pointer(b, np.float64))
            pointer(info, np.int32)[0] = not is_regular
        elif args.triangular:
            call(args.routine, (scratch + _UPLO, no, no, n, nrhs, a, n, b, n, info))
        else:
            call(args.routine, (n, nrhs, a, n, scratch + _IPIV, b, n, info))
        _fill_nan_on_failure(scratch, b, size * columns)
    return OK


class CholeskyArgs(NamedTuple):
    a: ArrayRef
    matrices: int
    size: int
    dpotrf: Address
    """Or 0, to use plain loops."""
    chunks: int


@native
def _factorize_plainly(a: Pointer, size: int) -> bool:
    """Return whether the matrix is positive definite."""
    for k in range(size):
        if not a[k * size + k] > 0:
            return False
        root = a[k * size + k] = math.sqrt(a[k * size + k])
        for row in range(k + 1, size):
            a[k * size + row] /= root
        for column in range(k + 1, size):
            factor = a[k * size + column]
            for row in range(column, size):
                a[column * size + row] -= factor * a[k * size + row]
    return True


@FixedKernel
def cholesky(args: CholeskyArgs, bases: Pointer, chunk: int, scratch: int) -> int:
    """Overwrite `a` with its lower Cholesky factor."""
    size, n = args.size, scratch + _N
    _store_lapack_arguments(scratch, size, size, 1)
    first, end = chunk_range(chunk, args.chunks, args.matrices)
    for k in range(first, end):
        a = locate(args.a, bases) + _ITEMSIZE * k * size * size
        if args.dpotrf:
            call(args.dpotrf, (scratch + _UPLO, n, a, n, scratch + _INFO))
        else:
            pointer(scratch + _INFO, np.int32)[0] = not _factorize_plainly(pointer(a, np.float64), size)
        for column in range(size):  # LAPACK leaves the upper triangle as it was.
            for row in range(column):
                pointer(a, np.float64)[column * size + row] = 0
        _fill_nan_on_failure(scratch, a, size * size)
    return OK


class DeterminantArgs(NamedTuple):
    value: ArrayRef
    sign: ArrayRef
    logarithm: ArrayRef
    a: ArrayRef
    matrices: int
    size: int
    dgetrf: Address
    chunks: int


@FixedKernel
def determinant(args: DeterminantArgs, bases: Pointer, chunk: int, scratch: int) -> int:
    """Compute the determinant, its sign and the logarithm of its magnitude, from an LU factorisation of `a`."""
    size, n = args.size, scratch + _N
    pivots = pointer(scratch + _IPIV, np.int32)
    _store_lapack_arguments(scratch, size, size, 0)
    first, end = chunk_range(chunk, args.chunks, args.matrices)
    for k in range(first, end):
        a = locate(args.a, bases) + _ITEMSIZE * k * size * size
        if size:
            call(args.dgetrf, (n, n, a, n, scratch + _IPIV, scratch + _INFO))
        value, sign, logarithm = 1.0, 1.0, 0.0
        for row in range(size):
            factor = pointer(a, np.float64)[row * (size + 1)] * (1 if pivots[row] == row + 1 else -1)
            value *= factor
            sign *= np.sign(factor)
            logarithm += np.log(abs(factor))
        if not 0 < abs(value) < math.inf:  # A partial product may be out of range although the determinant is not.
            value = sign * np.exp(logarithm)
        pointer(locate(args.value, bases), np.float64)[k] = value
        pointer(locate(args.sign, bases), np.float64)[k] = sign
        pointer(locate(args.logarithm, bases), np.float64)[k] = logarithm
    return OK


class RoutineParameter(NamedTuple):
    """An integer, a letter, or an array that has a part for each matrix or a workspace for each chunk."""

    array: ArrayRef
    """This is ignored if the parameter is not an array."""
    elements: int
    """The length of one part of the array, or 0 if the parameter is not an array."""
    is_workspace: bool = False
    number: int = 0


class RoutineArgs(NamedTuple):
    routine: Address
    matrices: int
    chunks: int
    input_position: int
    parameter_count: int
    parameters: Sequence[RoutineParameter]
    """All of the routine's parameters but the last, in which it reports a failure. There are at most 13."""


@native
def _is_finite(address: int, elements: int) -> bool:
    is_finite = True
    for k in range(elements):
        is_finite &= abs(pointer(address, np.float64)[k]) < math.inf
    return is_finite


@FixedKernel
def call_routine(args: RoutineArgs, bases: Pointer, chunk: int, scratch: int) -> int:
    """Call any routine on each matrix. Its results are NaN if it fails, or if the matrix is not finite."""
    count = args.parameter_count
    numbers, p = scratch + _WORDS, pointer(scratch + _WORDS + WORD_BYTES * count, np.int64)
    p[count] = scratch + _INFO
    first, end = chunk_range(chunk, args.chunks, args.matrices)
    for k in range(first, end):
        for position in range(count):
            parameter = args.parameters[position]
            offset = _ITEMSIZE * parameter.elements * (chunk if parameter.is_workspace else k)
            number = numbers + WORD_BYTES * position
            pointer(number, np.int64)[0] = parameter.number
            p[position] = locate(parameter.array, bases) + offset if parameter.elements else number
        pointer(scratch + _INFO, np.int32)[0] = 1
        # Some routines never return from a matrix that is not finite.
        if _is_finite(p[args.input_position], args.parameters[args.input_position].elements):
            # C lets a caller pass more arguments than a function takes.
            call(args.routine, (p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7], p[8], p[9], p[10], p[11], p[12], p[13]))
        for position in range(count):
            _fill_nan_on_failure(scratch, p[position], args.parameters[position].elements)
    return OK


class ExponentialArgs(NamedTuple):
    """The kernel computes with jets. A jet of order `k` is a matrix with its mixed derivatives in `k` directions: `2^k`
    parts, where the bits of a part's index say in which directions it is differentiated.
    """

    target: ArrayRef
    jets: ArrayRef
    """For each matrix, a jet of the exponent."""
    workspace: ArrayRef
    """For each chunk, two jets and a vector."""
    matrices: int
    size: int
    order: int
    dgemm: Address
    chunks: int


@native
def _add_jet_product(args: ExponentialArgs, target: int, factor: float, a: int, b: int, scratch: int) -> None:
    """Add `factor * a @ b` to a jet, by the product rule."""
    n, no, alpha, beta = scratch + _N, scratch + _NO, scratch + _WORDS, scratch + _WORDS + WORD_BYTES
    pointer(alpha, np.float64)[0], pointer(beta, np.float64)[0] = factor, 1
    part = _ITEMSIZE * args.size * args.size
    for i in range(1 << args.order):
        for j in range(1 << args.order):
            if not i & j:
                call(
                    args.dgemm,
                    (no, no, n, n, n, alpha, a + i * part, n, b + j * part, n, beta, target + (i | j) * part, n),
                )


@FixedKernel
def exponential(args: ExponentialArgs, bases: Pointer, chunk: int, scratch: int) -> int:
    """Compute the last part of each jet's exponential: halve the exponent, sum its series, and square the sum back.

    The result is held as `diag(ones) + rest`, where `ones` is 1 until a diagonal element has decayed. Otherwise the
    many halvings that one fast rate needs would round the slow rates away.
    """
    size, area = args.size, args.size * args.size
    elements = area << args.order
    rest = locate(args.workspace, bases) + _ITEMSIZE * chunk * (2 * elements + size)
    spare, ones = rest + _ITEMSIZE * elements, pointer(rest + 2 * _ITEMSIZE * elements, np.float64)
    _store_lapack_arguments(scratch, size, size, 0)
    first, end = chunk_range(chunk, args.chunks, args.matrices)
    for k in range(first, end):
        exponent = locate(args.jets, bases) + _ITEMSIZE * k * elements
        x, norm = pointer(exponent, np.float64), 0.0
        for column in range(size):
            total = 0.0
            for row in range(size):
                total += abs(x[column * size + row])
            norm = max(norm, total) if total == total else math.inf
            ones[column] = 1
        scale, halvings = 1.0, 0
        while 0.5 <= norm * scale < math.inf:
            scale, halvings = scale / 2, halvings + 1
        for i in range(elements):
            x[i] *= scale if norm < math.inf else math.nan

        memset(rest, 0, _ITEMSIZE * elements)
        for term in range(_SERIES_TERMS + args.order, 0, -1):  # Horner's rule
            for i in range(elements):
                pointer(spare, np.float64)[i] = x[i] / term
            _add_jet_product(args, spare, 1 / term, exponent, rest, scratch)
            rest, spare = spare, rest

        for _ in range(halvings):
            old, new = pointer(rest, np.float64), pointer(spare, np.float64)
            for i in range(size):
                if ones[i] and abs(1 + old[i * (size + 1)]) < 0.5:
                    old[i * (size + 1)] += 1
                    ones[i] = 0
            for column in range(size << args.order):
                one = ones[column % size]
                for row in range(size):
                    new[column * size + row] = (ones[row] + one) * old[column * size + row]
            _add_jet_product(args, spare, 1.0, rest, rest, scratch)
            rest, spare = spare, rest

        if args.order == 0:
            for i in range(size):
                pointer(rest, np.float64)[i * (size + 1)] += ones[i]
        memcpy(
            locate(args.target, bases) + _ITEMSIZE * k * area, rest + _ITEMSIZE * (elements - area), _ITEMSIZE * area
        )
    return OK
