"""The lowering rules of the primitives that have a fixed kernel in `runtime/kernels`.

A rule puts the inputs into the layout that the kernel wants, makes room for the results, and emits an `Instruction`
with the kernel's NamedTuple of arguments. `_lower_running_sum` is a short one to copy.
"""

import math
from typing import NamedTuple

from numba.extending import get_cython_function_address

from gradwire_engine.compiler import small_linalg
from gradwire_engine.compiler.chunks import count_chunks
from gradwire_engine.compiler.lowering import Lowering, lower, new_result
from gradwire_engine.compiler.statements import Instruction
from gradwire_engine.compiler.views import Source, View
from gradwire_engine.core.dtypes import FLOATS
from gradwire_engine.core.errors import GraphError, attach_node
from gradwire_engine.core.sizes import concrete_shape
from gradwire_engine.core.tensor import Node, Tensor
from gradwire_engine.primitives.banded import Band, BandFactor, BandSolve
from gradwire_engine.primitives.indexing import CheckIndices, Gather, IndexTable, Iota, MergeRows, Scatter
from gradwire_engine.primitives.linalg import Cholesky, Determinant, MatrixExponential, Qr, Solve
from gradwire_engine.primitives.ordering import ArgSort, RunningSum
from gradwire_engine.primitives.random import RandomUniform
from gradwire_engine.runtime.intrinsics import LANES
from gradwire_engine.runtime.kernels import banded, basic, indexing, linalg, ordering, random, sparse
from gradwire_engine.transforms.spectral import Eigh, Svd

# These estimate work for `count_chunks`, in plain operations.
_GATHER_WORK_PER_ROW = 100
_SCATTER_WORK_PER_ELEMENT = 10
_RANDOM_WORK_PER_ELEMENT = 15
_MERGE_WORK_PER_ELEMENT = 40

_MAX_PLAIN_WORK = 1 << 13
"""A smaller system is solved by plain loops. LAPACK takes longer to start, and its threads wait for one lock."""
_LAPACK_BLOCK = 64  # A workspace has room for blocks of this many columns, which is what LAPACK prefers at most.
_MAX_MERGED_PER_INSTRUCTION = 1 << 23  # A long row's sort is several instructions, so that it can be cancelled.


# Indexing


@lower.register
def _lower_iota(op: Iota, lowering: Lowering, node: Node) -> Source:
    target = new_result(node)
    if lowering.is_small(target.elements):
        return lowering.spell_out(target, range(target.elements))
    lowering.emit(Instruction(basic.iota, basic.IotaArgs(target, elements=target.elements), [target]))
    return target


@lower.register
def _lower_index_table(op: IndexTable, lowering: Lowering, node: Node) -> Source:
    target = new_result(node)
    if lowering.is_small(target.elements):
        return lowering.spell_out(target, op.values)
    arguments = basic.CopyWordsArgs(target, target.elements, list(map(basic.Word, op.values)))
    lowering.emit(Instruction(basic.copy_words, arguments, [target]))
    return target


@lower.register
def _lower_check_indices(op: CheckIndices, lowering: Lowering, node: Node) -> Source:
    target, size = new_result(node), int(op.size)

    def make_error(index: int) -> GraphError:
        expected = f"expected {-size if op.wraps else 0} to {size - 1}" if size else "the axis is empty"
        error = GraphError(f"{op.noun} {index} is out of range: {expected}", code="index_out_of_range")
        return attach_node(op.node_name, error)

    arguments = indexing.CheckIndicesArgs(
        target, indices=lowering.contiguous(node.inputs[0]), elements=target.elements, axis_size=size, wraps=op.wraps
    )
    lowering.emit(Instruction(indexing.check_indices, arguments, [target], make_error=make_error))
    return target


@lower.register
def _lower_gather(op: Gather, lowering: Lowering, node: Node) -> Source:
    table, indices = lowering.view(node.inputs[0]), lowering.contiguous(node.inputs[1])
    target = new_result(node)
    batches, indices_per_batch, columns = target.shape
    if columns > 1 and table.strides[2] != 1:
        table = lowering.contiguous(node.inputs[0])
    rows, row_bytes = batches * indices_per_batch, columns * table.itemsize
    chunks = count_chunks(rows * (row_bytes / 2 + _GATHER_WORK_PER_ROW), rows)
    arguments = indexing.GatherArgs(
        target=target,
        table=table,
        indices=indices,
        batches=batches,
        indices_per_batch=indices_per_batch,
        row_bytes=row_bytes,
        batch_stride=table.strides[0] * table.itemsize,
        row_stride=table.strides[1] * table.itemsize,
        chunks=chunks,
    )
    lowering.emit(Instruction(indexing.gather, arguments, [target], chunks))
    return target


@lower.register
def _lower_scatter(op: Scatter, lowering: Lowering, node: Node) -> Source:
    values, indices = map(lowering.contiguous, node.inputs)
    table = lowering.zeros(concrete_shape(node.outputs[0].shape), values.dtype)
    batches, indices_per_batch, columns = values.shape
    chunks = count_chunks(values.elements * _SCATTER_WORK_PER_ELEMENT, batches)
    arguments = indexing.ScatterAddArgs(
        table=table,
        values=values,
        indices=indices,
        batches=batches,
        indices_per_batch=indices_per_batch,
        columns=columns,
        table_rows=int(op.rows),
        float_bytes=values.itemsize if values.dtype in FLOATS else 0,
        chunks=chunks,
    )
    lowering.emit(Instruction(indexing.scatter_add, arguments, [table], chunks))
    return table


@lower.register
def _lower_merge_rows(op: MergeRows, lowering: Lowering, node: Node) -> list[Source]:
    rows, values = map(lowering.contiguous, node.inputs)
    unique_rows, merged_values = new_result(node, 0), new_result(node, 1)
    buckets = View.fresh((2 << rows.elements.bit_length(),), "int32")  # The hash table stays less than half full.
    row_count, columns = values.shape
    arguments = sparse.MergeRowsArgs(
        unique_rows=unique_rows,
        merged_values=merged_values,
        buckets=buckets,
        rows=rows,
        values=values,
        row_count=row_count,
        columns=columns,
        itemsize=values.itemsize,
        bucket_count=buckets.elements,
    )
    lowering.emit(Instruction(sparse.merge_rows, arguments, [unique_rows, merged_values, buckets]))
    return [unique_rows, merged_values]


# Random numbers


@lower.register
def _lower_random_uniform(op: RandomUniform, lowering: Lowering, node: Node) -> Source:
    keys, target = lowering.contiguous(node.inputs[0]), new_result(node)
    elements_per_draw = math.prod(concrete_shape(op.shape))
    chunks = count_chunks(target.elements * _RANDOM_WORK_PER_ELEMENT, elements_per_draw)
    arguments = random.UniformArgs(
        target=target,
        keys=keys,
        draws=target.elements // elements_per_draw,
        keys_per_draw=keys.shape[-1],
        elements_per_draw=elements_per_draw,
        itemsize=target.itemsize,
        stream=op.stream,
        chunks=chunks,
    )
    lowering.emit(Instruction(random.uniform, arguments, [target], chunks))
    return target


# Sorting and running sums


def _copy_to_64_bits(lowering: Lowering, x: Tensor) -> View:
    return lowering.copy(lowering.places[x], concrete_shape(x.shape), "float64" if x.dtype in FLOATS else "int64")


@lower.register
def _lower_argsort(op: ArgSort, lowering: Lowering, node: Node) -> Source:
    x = _copy_to_64_bits(lowering, node.inputs[0])
    target, spare = new_result(node), new_result(node)
    rows, length = math.prod(x.shape[:-1]), x.shape[-1]
    passes = max(length - 1, 0).bit_length()
    passes_per_instruction = max(1, _MAX_MERGED_PER_INSTRUCTION // max(length, 1))
    chunks = count_chunks(x.elements * _MERGE_WORK_PER_ELEMENT * min(passes, passes_per_instruction), rows)
    for first_pass in range(0, max(passes, 1), passes_per_instruction):
        arguments = ordering.ArgsortArgs(
            target=target,
            spare=spare,
            x=x,
            rows=rows,
            length=length,
            is_float=x.dtype in FLOATS,
            descending=op.descending,
            chunks=chunks,
            passes=passes,
            first_pass=first_pass,
            end_pass=min(first_pass + passes_per_instruction, passes),
        )
        lowering.emit(Instruction(ordering.argsort, arguments, [target, spare], chunks))
    return target


@lower.register
def _lower_running_sum(op: RunningSum, lowering: Lowering, node: Node) -> Source:
    x = _copy_to_64_bits(lowering, node.inputs[0])
    arguments = ordering.RunningSumArgs(x, rows=math.prod(x.shape[:-1]), length=x.shape[-1], is_float=x.dtype in FLOATS)
    lowering.emit(Instruction(ordering.running_sum, arguments, writes=[x]))
    return lowering.copy(x, x.shape, node.outputs[0].dtype)


# Linear algebra


def _lapack_address(routine: str, library: str = "lapack") -> int:
    """Return the address of a routine in SciPy's LAPACK or BLAS, which is loaded on first use."""
    return int(get_cython_function_address(f"scipy.linalg.cython_{library}", routine))


def _new_column_major(x: Tensor) -> View:
    *batch, rows, columns = concrete_shape(x.shape)
    return View.fresh((*batch, columns, rows), x.dtype).permute([*range(len(batch)), x.ndim - 1, x.ndim - 2])


def _copy_column_major(lowering: Lowering, x: Tensor) -> View:
    """Return a copy of a batch of matrices that LAPACK may overwrite."""
    return lowering.assign("cast", _new_column_major(x), lowering.places[x])


def _count_lapack_chunks(matrices: int, operations_per_matrix: int) -> int:
    """Only a long batch is cut into chunks, so that it can be cancelled."""
    return count_chunks(matrices * operations_per_matrix / 8, matrices, usual=1)


def _is_tiny(lowering: Lowering, node: Node) -> bool:
    """Return whether a matrix, and each row of it with any right-hand sides, is small enough to unroll."""
    shapes = [concrete_shape(x.shape) for x in node.inputs]
    row_elements = math.prod(shapes[0][:-2]) * sum(shape[-1] for shape in shapes)
    return shapes[0][-1] <= small_linalg.MAX_SIZE and lowering.is_small(max(row_elements, *map(math.prod, shapes)))


@lower.register
def _lower_solve(op: Solve, lowering: Lowering, node: Node) -> Source:
    if _is_tiny(lowering, node):
        return lowering.lower_instead(small_linalg.solve(node.inputs[0], node.inputs[1], op.lower))
    a, b = (_copy_column_major(lowering, x) for x in node.inputs)
    matrices, size, columns = math.prod(b.shape[:-2]), b.shape[-2], b.shape[-1]
    triangular = op.lower is not None
    chunks = _count_lapack_chunks(matrices, size**2 * (columns if triangular else columns + size))
    arguments = linalg.SolveArgs(
        a=a,
        b=b,
        matrices=matrices,
        size=size,
        columns=columns,
        routine=0
        if size**2 * (columns + size) <= _MAX_PLAIN_WORK
        else _lapack_address("dtrtrs" if triangular else "dgesv"),
        triangular=triangular,
        lower=bool(op.lower),
        chunks=chunks,
    )
    lowering.emit(Instruction(linalg.solve, arguments, [a, b], chunks))
    return b


@lower.register
def _lower_cholesky(op: Cholesky, lowering: Lowering, node: Node) -> Source:
    if _is_tiny(lowering, node):
        return lowering.lower_instead(small_linalg.cholesky(node.inputs[0]))
    a = _copy_column_major(lowering, node.inputs[0])
    matrices, size = math.prod(a.shape[:-2]), a.shape[-1]
    chunks = _count_lapack_chunks(matrices, size**3)
    dpotrf = 0 if size**3 <= _MAX_PLAIN_WORK else _lapack_address("dpotrf")
    arguments = linalg.CholeskyArgs(a, matrices=matrices, size=size, dpotrf=dpotrf, chunks=chunks)
    lowering.emit(Instruction(linalg.cholesky, arguments, [a], chunks))
    return a


@lower.register
def _lower_determinant(op: Determinant, lowering: Lowering, node: Node) -> list[Source]:
    a = _copy_column_major(lowering, node.inputs[0])
    value, sign, logarithm = (new_result(node, k) for k in range(3))
    matrices, size = value.elements, a.shape[-1]
    chunks = _count_lapack_chunks(matrices, size**3)
    arguments = linalg.DeterminantArgs(
        value=value,
        sign=sign,
        logarithm=logarithm,
        a=a,
        matrices=matrices,
        size=size,
        dgetrf=_lapack_address("dgetrf"),
        chunks=chunks,
    )
    lowering.emit(Instruction(linalg.determinant, arguments, [value, sign, logarithm, a], chunks))
    return [value, sign, logarithm]


class _Workspace(NamedTuple):
    elements: int


def _call_lapack(lowering: Lowering, routine: str, *values: int | str | View | _Workspace, effort: int) -> None:
    """Call a routine on each of a batch of matrices, which are the first view among the values of its parameters.

    For `m` by `n` matrices, the routine takes about `effort * m * n^2` operations.
    """
    position, a = next((k, value) for k, value in enumerate(values) if isinstance(value, View))
    if not a.elements:
        return
    *batch, rows, columns = a.shape
    matrices = math.prod(batch)
    chunks = _count_lapack_chunks(matrices, effort * rows * columns**2)

    def describe(value: int | str | View | _Workspace) -> linalg.RoutineParameter:
        if isinstance(value, View):
            return linalg.RoutineParameter(value, value.elements // matrices)
        if isinstance(value, _Workspace):
            return linalg.RoutineParameter(View.fresh((chunks, *value), "float64"), value.elements, is_workspace=True)
        return linalg.RoutineParameter(a, 0, number=ord(value) if isinstance(value, str) else value)

    parameters = [describe(value) for value in values]
    arguments = linalg.RoutineArgs(_lapack_address(routine), matrices, chunks, position, len(parameters), parameters)
    writes = [x.array for x in parameters if x.elements and isinstance(x.array, View)]
    lowering.emit(Instruction(linalg.call_routine, arguments, writes, chunks))


@lower.register
def _lower_eigh(op: Eigh, lowering: Lowering, node: Node) -> list[Source]:
    a, values = _copy_column_major(lowering, node.inputs[0]), new_result(node)
    n = a.shape[-1]
    work, integers = _Workspace(1 + 2 * n * (n + _LAPACK_BLOCK)), _Workspace(3 + 5 * n)
    _call_lapack(lowering, "dsyevd", "V", "L", n, a, n, values, work, *work, integers, *integers, effort=8)
    return [values, a]


@lower.register
def _lower_svd(op: Svd, lowering: Lowering, node: Node) -> list[Source]:
    a = _copy_column_major(lowering, node.inputs[0])
    u, values, vh = _new_column_major(node.outputs[0]), new_result(node, 1), _new_column_major(node.outputs[2])
    m, n = a.shape[-2:]
    work, integers = _Workspace(4 * n * (n + _LAPACK_BLOCK)), _Workspace(8 * n)
    _call_lapack(lowering, "dgesdd", "S", m, n, a, m, values, u, m, vh, n, work, *work, integers, effort=16)
    return [u, values, vh]


@lower.register
def _lower_qr(op: Qr, lowering: Lowering, node: Node) -> list[Source]:
    a = _copy_column_major(lowering, node.inputs[0])
    *batch, m, n = a.shape
    scales, work = View.fresh((*batch, n), a.dtype), _Workspace(n * _LAPACK_BLOCK)
    _call_lapack(lowering, "dgeqrf", m, n, a, m, scales, work, *work, effort=2)
    # The factor `r` is the upper triangle. Below it lie the reflections, which the second routine expands to `q`.
    top = lowering.copy(a._replace(shape=(*batch, n, n)), (*batch, n, n))
    _call_lapack(lowering, "dorgqr", m, n, n, a, m, scales, work, *work, effort=2)
    return [a, top]


@lower.register
def _lower_matrix_exponential(op: MatrixExponential, lowering: Lowering, node: Node) -> Source:
    target, order = new_result(node), len(node.inputs) - 1
    *batch, size, _ = target.shape
    matrices, parts = math.prod(batch), 1 << order
    jets = lowering.zeros((*batch, parts, size, size), target.dtype)
    first_part = jets._replace(shape=target.shape, strides=(*jets.strides[:-3], size, 1))
    for k, x in enumerate(node.inputs):  # The matrix is part 0, and the directions are parts 1, 2, 4 and so on.
        lowering.assign("cast", first_part._replace(offset=(1 << k) // 2 * size**2), lowering.places[x])
    chunks = _count_lapack_chunks(matrices, 64 * 3**order * size**3)
    workspace = View.fresh((chunks, 2 * parts * size**2 + size), target.dtype)
    arguments = linalg.ExponentialArgs(
        target=target,
        jets=jets,
        workspace=workspace,
        matrices=matrices,
        size=size,
        order=order,
        dgemm=_lapack_address("dgemm", "blas"),
        chunks=chunks,
    )
    lowering.emit(Instruction(linalg.exponential, arguments, [target, jets, workspace], chunks))
    return target


def _band_factors(band: Band, entries: View, pivots: View, order: View) -> banded.Factors:
    return banded.Factors(entries, pivots, order, band.size, band.lower, band.upper, band.row_stride)


@lower.register
def _lower_band_factor(op: BandFactor, lowering: Lowering, node: Node) -> list[Source]:
    compressed, order = map(lowering.contiguous, node.inputs)
    entries, pivots = new_result(node, 0), new_result(node, 1)
    arguments = banded.FactorArgs(_band_factors(op.band, entries, pivots, order), compressed, op.band.colours)
    lowering.emit(Instruction(banded.band_factor, arguments, [entries, pivots]))
    return [entries, pivots]


@lower.register
def _lower_band_solve(op: BandSolve, lowering: Lowering, node: Node) -> Source:
    vectors, *factors = map(lowering.contiguous, node.inputs[:4])
    target, work = new_result(node), View.fresh((op.band.size, LANES), "float64")
    count = target.elements // op.band.size
    arguments = banded.SolveArgs(_band_factors(op.band, *factors), target, vectors, count, work, op.transposed)
    lowering.emit(Instruction(banded.band_solve, arguments, [target, work]))
    return target
