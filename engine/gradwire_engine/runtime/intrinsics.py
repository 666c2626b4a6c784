"""The operations that numba lacks and the runtime needs: pointers, calls by address, atomics, vectors, prefetching."""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gradwire_engine.runtime.native import native


def _intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap numba's decorator, which has no types. `definition` returns a signature, and a function that emits IR."""
    return cast(Callable[..., Any], intrinsic(definition))


_WORD = ir.IntType(64)
LANES = 8
_BLOCK_BYTES = 32
_MAX_INLINE_COPY_BYTES = 32 * _BLOCK_BYTES


@_intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    """Return the memory at an address, as elements of a NumPy scalar type."""
    result = types.CPointer(element.instance_type)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, element), generate


@_intrinsic
def address_of(_: Any, record: Any) -> Any:
    """Return the address of a record among a kernel's arguments."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], _WORD)

    return types.int64(record), generate


@_intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call the machine code at an address with a tuple of int64 arguments, and return its int64 result."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        function = builder.inttoptr(values[0], ir.FunctionType(_WORD, [_WORD] * len(arguments)).as_pointer())
        return builder.call(function, [builder.extract_value(values[1], k) for k in range(len(arguments))])

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), generate


@_intrinsic
def atomic_load(_: Any, address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(values[0], _WORD.as_pointer()), "acquire", 8)

    return types.int64(types.int64), generate


@_intrinsic
def atomic_store(_: Any, address: Any, value: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        builder.store_atomic(values[1], builder.inttoptr(values[0], _WORD.as_pointer()), "release", 8)

    return types.void(types.int64, types.int64), generate


@_intrinsic
def atomic_add(_: Any, address: Any, amount: Any) -> Any:
    """Add to the word at an address, and return its previous value."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(values[0], _WORD.as_pointer()), values[1], "acq_rel")

    return types.int64(types.int64, types.int64), generate


@_intrinsic
def _copy_block(_: Any, target: Any, source: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        block_pointer = ir.VectorType(ir.IntType(8), _BLOCK_BYTES).as_pointer()
        target_block, source_block = (builder.inttoptr(address, block_pointer) for address in values)
        builder.store(builder.load(source_block, align=1), target_block, align=1)

    return types.void(types.int64, types.int64), generate


def _lanes_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.VectorType(ir.DoubleType(), LANES).as_pointer())


@_intrinsic
def subtract_multiple(_: Any, target: Any, source: Any, factor: Any) -> Any:
    """Subtract `factor` times the LANES float64 numbers at one address from those at another."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        target_lanes, source_lanes = (_lanes_at(builder, address) for address in values[:2])
        factors = ir.Constant(ir.VectorType(ir.DoubleType(), LANES), ir.Undefined)
        for lane in range(LANES):
            factors = builder.insert_element(factors, values[2], _WORD(lane))
        product = builder.fmul(factors, builder.load(source_lanes, align=8), flags=["contract"])
        difference = builder.fsub(builder.load(target_lanes, align=8), product, flags=["contract"])
        builder.store(difference, target_lanes, align=8)

    return types.void(types.int64, types.int64, types.float64), generate


@_intrinsic
def swap_lanes(_: Any, first: Any, second: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        places = [_lanes_at(builder, address) for address in values]
        for lanes, place in zip([builder.load(place, align=8) for place in places], reversed(places), strict=True):
            builder.store(lanes, place, align=8)

    return types.void(types.int64, types.int64), generate


@_intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start to bring a line into the cache. Any address is safe."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        line = builder.inttoptr(values[0], _WORD.as_pointer())
        int32 = ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [line.type, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [line, int32(0), int32(3), int32(1)])  # for reading, into every level, as data

    return types.void(types.int64), generate


sched_yield: Callable[[], int] = types.ExternalFunction("sched_yield", types.int32())
memcpy: Callable[[int, int, int], int] = types.ExternalFunction("memcpy", types.int64(*[types.int64] * 3))
memset: Callable[[int, int, int], int] = types.ExternalFunction("memset", types.int64(*[types.int64] * 3))


@native
def copy_row(target: int, source: int, size: int) -> None:
    """Copy `size` bytes, as `memcpy` does, but without the cost of a call for the usual sizes of a row."""
    if not _BLOCK_BYTES <= size <= _MAX_INLINE_COPY_BYTES:
        memcpy(target, source, size)
        return
    offset, last = 0, size - _BLOCK_BYTES
    while offset < last:
        _copy_block(target + offset, source + offset)
        offset += _BLOCK_BYTES
    _copy_block(target + last, source + last)  # The last block may overlap the one before it.
