"""The raw memory access that kernels are written in."""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gradwire_engine.runtime.native import native


def _llvm(definition: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], intrinsic(definition))


_WORD = ir.IntType(64)
_BLOCK = 32


@_llvm
def pointer(_: Any, address: Any, element: Any) -> Any:
    """The memory at an address, as elements of a NumPy scalar type."""
    result = types.CPointer(element.instance_type)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, element), generate


@_llvm
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call machine code that takes a tuple's words and returns one."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        function = builder.inttoptr(values[0], ir.FunctionType(_WORD, [_WORD] * len(arguments)).as_pointer())
        return builder.call(function, [builder.extract_value(values[1], k) for k in range(len(arguments))])

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), generate


@_llvm
def atomic_load(_: Any, address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(values[0], _WORD.as_pointer()), "acquire", 8)

    return types.int64(types.int64), generate


@_llvm
def atomic_store(_: Any, address: Any, value: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        builder.store_atomic(values[1], builder.inttoptr(values[0], _WORD.as_pointer()), "release", 8)

    return types.void(types.int64, types.int64), generate


@_llvm
def atomic_add(_: Any, address: Any, amount: Any) -> Any:
    """Add, and return the value from before."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(values[0], _WORD.as_pointer()), values[1], "acq_rel")

    return types.int64(types.int64, types.int64), generate


@_llvm
def _copy_block(_: Any, target: Any, source: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        end, start = (builder.inttoptr(at, ir.VectorType(ir.IntType(8), _BLOCK).as_pointer()) for at in values)
        builder.store(builder.load(start, align=1), end, align=1)

    return types.void(types.int64, types.int64), generate


@_llvm
def prefetch(_: Any, address: Any) -> Any:
    """Start to bring a line into the cache. Any address is safe."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        at, number = builder.inttoptr(values[0], _WORD.as_pointer()), ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [at.type, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [at, number(0), number(3), number(1)])  # to read, into every level, as data

    return types.void(types.int64), generate


sched_yield: Callable[[], int] = types.ExternalFunction("sched_yield", types.int32())
memcpy: Callable[[int, int, int], int] = types.ExternalFunction("memcpy", types.int64(*[types.int64] * 3))
memset: Callable[[int, int, int], int] = types.ExternalFunction("memset", types.int64(*[types.int64] * 3))


@native
def copy_row(target: int, source: int, size: int) -> None:
    """`memcpy`, without the cost of a call for the usual sizes."""
    if not _BLOCK <= size <= 32 * _BLOCK:
        memcpy(target, source, size)
        return
    at, last = 0, size - _BLOCK
    while at < last:
        _copy_block(target + at, source + at)
        at += _BLOCK
    _copy_block(target + last, source + last)
