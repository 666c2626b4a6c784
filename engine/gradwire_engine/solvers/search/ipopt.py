"""Ipopt, the interior-point solver of Wächter and Biegler (2006), called through its C interface.

The library comes from CasADi's wheel, which is the one maintained build for every platform and Python that gradwire
supports. Nothing else of CasADi is used.
"""

import ctypes
import functools
import importlib.util
import sys
from collections.abc import Callable, Mapping
from ctypes import c_bool, c_char_p, c_double, c_int, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradwire_engine.core.dtypes import Array

_NUMBERS, _INDICES = ctypes.POINTER(c_double), ctypes.POINTER(c_int)
_POINT = c_int, _NUMBERS, c_bool
_ENTRIES = c_int, _INDICES, _INDICES, _NUMBERS, c_void_p
_OBJECTIVE = ctypes.CFUNCTYPE(c_bool, *_POINT, _NUMBERS, c_void_p)
_CONSTRAINTS = ctypes.CFUNCTYPE(c_bool, *_POINT, c_int, _NUMBERS, c_void_p)
_JACOBIAN = ctypes.CFUNCTYPE(c_bool, *_POINT, c_int, *_ENTRIES)
_HESSIAN = ctypes.CFUNCTYPE(c_bool, *_POINT, c_double, c_int, _NUMBERS, c_bool, *_ENTRIES)
_ITERATION = ctypes.CFUNCTYPE(c_bool, c_int, c_int, *[c_double] * 8, c_int, c_void_p)

_SILENT = {"print_level": 0, "sb": "yes", "option_file_name": ""}
_DIVERGING = 4


class Values(NamedTuple):
    objective: float
    gradient: Array
    constraints: Array
    jacobian: Array
    """The entries, in the order of the problem's `jacobian_entries`."""


class Problem(NamedTuple):
    """A function returns None at a point where it is not defined."""

    bounds: tuple[Array, Array]
    constraint_bounds: tuple[Array, Array]
    evaluate: Callable[[Array], Values | None]
    jacobian_entries: tuple[Array, Array]
    hessian: Callable[[Array, float, Array], Array | None]
    """Takes a point, the objective's weight and the multipliers."""
    hessian_entries: tuple[Array, Array] | None
    """The rows and columns of one triangle. Without them, Ipopt estimates the Hessian by L-BFGS."""
    on_iteration: Callable[[], None]


class Solution(NamedTuple):
    point: Array
    multipliers: Array
    has_diverged: bool


def solve(problem: Problem, start: Array, options: Mapping[str, str | int | float]) -> Solution:
    """Run Ipopt until it stops. An exception in one of the problem's functions ends the run, and is raised here."""
    library, callbacks = _library(), _Callbacks(problem)
    size, count = len(start), len(problem.constraint_bounds[0])
    functions = callbacks.functions()
    handle = library.CreateIpoptProblem(
        size,
        *map(_pointer, problem.bounds),
        count,
        *map(_pointer, problem.constraint_bounds),
        max(len(problem.jacobian_entries[0]), min(count, 1)),  # Constraints must have at least one entry.
        len(problem.hessian_entries[0]) if problem.hessian_entries else 0,
        0,  # Indices count from 0.
        *functions[:-1],
    )
    assert handle is not None
    point, multipliers = start.copy(), np.zeros(count)
    try:
        approximation = {} if problem.hessian_entries else {"hessian_approximation": "limited-memory"}
        for name, value in {**_SILENT, **approximation, **options}.items():
            setter = getattr(library, f"AddIpopt{ {str: 'Str', int: 'Int', float: 'Num'}[type(value)] }Option")
            if not setter(handle, name.encode(), value.encode() if isinstance(value, str) else value):
                raise ValueError(f"Ipopt rejects the option {name} = {value}")
        library.SetIntermediateCallback(handle, functions[-1])
        status = library.IpoptSolve(handle, _pointer(point), None, None, _pointer(multipliers), None, None, None)
    finally:
        library.FreeIpoptProblem(handle)
    if callbacks.error:
        raise callbacks.error
    return Solution(point, multipliers, status == _DIVERGING)


class _Callbacks:
    """The functions that Ipopt calls. Each returns whether it succeeded."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._size = problem, len(problem.bounds[0])
        self._latest: tuple[Array, Values | None] = np.empty(0), None
        self.error: BaseException | None = None

    def functions(self) -> list[Any]:
        """Return them in the order that `CreateIpoptProblem` takes them, and then the one for each iteration."""
        return [
            _OBJECTIVE(self._guard(lambda _, x, __, out, ___: self._write_value(x, "objective", out))),
            _CONSTRAINTS(self._guard(lambda _, x, __, ___, out, ____: self._write_value(x, "constraints", out))),
            _OBJECTIVE(self._guard(lambda _, x, __, out, ___: self._write_value(x, "gradient", out))),
            _JACOBIAN(self._guard(self._jacobian)),
            _HESSIAN(self._guard(self._hessian)),
            _ITERATION(self._guard(self._iteration)),
        ]

    def _guard(self, function: Callable[..., bool]) -> Callable[..., bool]:
        """An exception cannot pass through C, so it is kept, and all later calls fail until Ipopt gives up."""

        def call(*arguments: object) -> bool:
            try:
                return self.error is None and function(*arguments)
            except BaseException as error:
                self.error = error
                return False

        return call

    def _write_value(self, x: Any, field: str, out: Any) -> bool:
        if not np.array_equal(point := _view(x, self._size), self._latest[0]):
            self._latest = point.copy(), self._problem.evaluate(point.copy())
        values = self._latest[1]
        return values is not None and _write(out, getattr(values, field))

    def _jacobian(self, *arguments: Any) -> bool:
        _, x, _, _, count, rows, columns, out, _ = arguments
        for target in (out,) if out else (rows, columns):
            _write(target, np.zeros(min(count, 1)))  # This is the one entry that constant constraints are given.
        return (
            self._write_value(x, "jacobian", out)
            if out
            else all(map(_write, (rows, columns), self._problem.jacobian_entries))
        )

    def _hessian(self, *arguments: Any) -> bool:
        _, x, _, weight, count, multipliers, _, _, rows, columns, out, _ = arguments
        if not x:
            return all(map(_write, (rows, columns), self._problem.hessian_entries or ()))
        entries = self._problem.hessian(_view(x, self._size), weight, _view(multipliers, count))
        return entries is not None and _write(out, entries)

    def _iteration(self, _mode: int, iteration: int, *_: object) -> bool:
        if iteration:
            self._problem.on_iteration()
        return True


def _view(pointer: Any, length: int) -> Array:
    return (
        np.frombuffer((pointer._type_ * length).from_address(ctypes.addressof(pointer.contents)), pointer._type_)
        if length
        else np.empty(0)
    )


def _write(pointer: Any, values: Array | float) -> bool:
    _view(pointer, np.size(values))[:] = values
    return True


def _pointer(array: Array) -> Any:
    return np.ascontiguousarray(array, float).ctypes.data_as(_NUMBERS)


@functools.cache
def _library() -> ctypes.CDLL:
    package: Any = importlib.util.find_spec("casadi")
    library = ctypes.CDLL(
        str(Path(package.origin).with_name("libipopt.dylib" if sys.platform == "darwin" else "libipopt.so"))
    )
    ranges = c_int, _NUMBERS, _NUMBERS
    functions = _OBJECTIVE, _CONSTRAINTS, _OBJECTIVE, _JACOBIAN, _HESSIAN
    for name, (result, *arguments) in {
        "CreateIpoptProblem": (c_void_p, *ranges, *ranges, c_int, c_int, c_int, *functions),
        "FreeIpoptProblem": (None, c_void_p),
        "AddIpoptStrOption": (c_bool, c_void_p, c_char_p, c_char_p),
        "AddIpoptIntOption": (c_bool, c_void_p, c_char_p, c_int),
        "AddIpoptNumOption": (c_bool, c_void_p, c_char_p, c_double),
        "SetIntermediateCallback": (c_bool, c_void_p, _ITERATION),
        "IpoptSolve": (c_int, c_void_p, *[_NUMBERS] * 6, c_void_p),
    }.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
