"""Convolution, pooling and resizing."""

import functools
import math
import operator as python
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradwire_engine.core.dtypes import FLOATS
from gradwire_engine.core.operation import OPERATIONS
from gradwire_engine.core.sizes import Size
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.onnx.operators.arithmetic import like
from gradwire_engine.onnx.operators.shapes import pad_or_crop
from gradwire_engine.onnx.operators.table import operator, register_all
from gradwire_engine.onnx.values import (
    Data,
    Floats,
    Sizes,
    UnsupportedError,
    Value,
    along,
    as_tensor,
    fixed,
    known_numbers,
    spread_along,
)
from gradwire_engine.ops import reductions, shapes
from gradwire_engine.ops.arithmetic import abs, astype, ceil, clip, floor, maximum, minimum
from gradwire_engine.ops.indexing import take
from gradwire_engine.ops.logic import where
from gradwire_engine.ops.pooling import ceil_mode_padding
from gradwire_engine.ops.resampling import scaled_size

_MAX_SLICES = 64


class _Window(NamedTuple):
    """A kernel that slides over the spatial axes. `pads` has the widths before each, and then those after."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[int]

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations, strict=True)]

    def pad(self, x: Tensor, value: float = 0, pads: Sequence[int] = ()) -> Tensor:
        return pad_or_crop(x, pads or self.pads, value, range(2, x.ndim))


def _read_window(x: Tensor, kernel: Sequence[int], strides: Any, dilations: Any, pads: Any, auto_pad: str) -> _Window:
    ones = [1] * (x.ndim - 2)
    window = _Window(kernel, strides or ones, dilations or ones, pads or [0] * 2 * len(ones))
    if not auto_pad.startswith("SAME"):
        return window
    totals = [
        max(span - (1 if stride == 1 else fixed(size) % stride or stride), 0)
        for size, span, stride in zip(x.shape[2:], window.spans, window.strides, strict=True)
    ]
    return window._replace(pads=_halve(totals, auto_pad))


def _halve(totals: Sequence[int], auto_pad: str) -> list[int]:
    before = [total // 2 if auto_pad == "SAME_UPPER" else total - total // 2 for total in totals]
    return [*before, *map(python.sub, totals, before)]


def _call(name: str, x: Tensor, *inputs: Tensor | None, **attributes: object) -> Tensor:
    if (operation := OPERATIONS.get(f"{name}{x.ndim - 2}d")) is None:
        raise UnsupportedError(f"{x.ndim - 2} spatial axes")
    result = operation.record([x, *inputs], attributes)
    assert isinstance(result, Tensor)
    return result


@operator("Conv")
def _convolve(
    x: Data,
    weight: Data,
    bias: Data | None = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: object = None,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = _read_window(x, list(map(fixed, weight.shape[2:])), strides, dilations, pads, auto_pad)
    return _call("conv", window.pad(x), weight, bias, stride=window.strides, dilation=window.dilations, groups=group)


@operator("ConvTranspose")
def _convolve_transposed(
    x: Data,
    weight: Data,
    bias: Data | None = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: object = None,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> Tensor:
    rank, window = x.ndim - 2, _read_window(x, list(map(fixed, weight.shape[2:])), strides, dilations, pads, "NOTSET")
    y = _call("conv_transpose", x, weight, stride=window.strides, dilation=window.dilations, groups=group)
    extras, pads = output_padding or [0] * rank, window.pads
    if output_shape:
        excess = [fixed(size) - wanted for size, wanted in zip(y.shape[2:], output_shape[-rank:], strict=True)]
        totals = list(map(python.add, excess, extras))
        pads = _halve([max(total, 0) for total in totals], auto_pad)
        pads[rank:] = map(python.sub, totals, pads[:rank])
    elif auto_pad.startswith("SAME"):
        pads = _halve([a + b - c for a, b, c in zip(window.spans, extras, window.strides, strict=True)], auto_pad)
    y = window.pad(y, 0, [*map(python.neg, pads[:rank]), *map(python.sub, extras, pads[rank:])])
    return y if bias is None else y + spread_along(bias, 1, y.ndim)


def _offsets(span: int, gap: int = 1) -> range:
    """Each offset within a kernel takes a node."""
    if len(offsets := range(0, span, gap)) > _MAX_SLICES:
        raise UnsupportedError(f"a kernel of more than {_MAX_SLICES} elements along an axis")
    return offsets


def _slide(x: Tensor, window: _Window, name: str, combine: Callable[[Sequence[Tensor]], Tensor]) -> Tensor:
    """Pool a padded tensor by the op of this name. Where that cannot, pool one axis at a time, from slices."""
    if x.ndim <= 4 and max(window.dilations) == 1:
        return _call(name, x, kernel_size=window.kernel, stride=window.strides)
    for axis, span, gap, stride in zip(range(2, x.ndim), window.spans, window.dilations, window.strides, strict=True):
        x = combine([x[along(axis, x.ndim, slice(k, k + 1 - span or None, stride))] for k in _offsets(span, gap)])
    return x


def _average(x: Tensor, window: _Window) -> Tensor:
    return _slide(x, window, "avg_pool", lambda parts: functools.reduce(python.add, parts) / len(parts))


def _pooling(kind: str) -> Callable[..., Tensor]:
    def pool(
        x: Data,
        kernel_shape: Sequence[int],
        auto_pad: str = "NOTSET",
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        strides: Sequence[int] = (),
        ceil_mode: int = 0,
        count_include_pad: int = 0,
        storage_order: int = 0,
        p: float = 2,
    ) -> Tensor:
        rank, declared = x.ndim - 2, _read_window(x, kernel_shape, strides, dilations, pads, auto_pad)
        after = declared.pads[rank:]
        if ceil_mode and auto_pad == "NOTSET":
            after = list(map(ceil_mode_padding, after, declared.spans, declared.strides))
        window = declared._replace(pads=[*declared.pads[:rank], *after])
        if count_include_pad and window != declared and max(window.dilations) > 1:  # ONNX and its runtime disagree.
            raise UnsupportedError("count_include_pad, ceil_mode and dilations together")
        if kind == "max":
            lowest = -math.inf if x.dtype in FLOATS else 0
            return _slide(window.pad(x, lowest), window, "max_pool", functools.partial(functools.reduce, maximum))
        if kind == "norm":
            return (_average(window.pad(abs(x) ** p), window) * math.prod(kernel_shape)) ** (1 / p)
        if not any(window.pads):
            return _average(x, window)
        counted = declared.pad(like(shapes.broadcast_to(1, shape=[1, 1, *x.shape[2:]]), x), count_include_pad)
        counted = window.pad(counted, 0, list(map(python.sub, window.pads, declared.pads)))
        return _average(window.pad(x), window) / _average(counted, window)

    return pool


def _over_space(reduce: Callable[..., Tensor], x: Tensor, **options: float) -> Tensor:
    return reduce(x, axis=list(range(2, x.ndim)), keepdims=True, **options)


def _global_norm(x: Data, p: float = 2) -> Tensor:
    return _over_space(reductions.vector_norm, x, ord=p)


register_all(
    {
        "MaxPool": _pooling("max"),
        "AveragePool": _pooling("mean"),
        "LpPool": _pooling("norm"),
        "GlobalMaxPool": lambda x: _over_space(reductions.max, x),
        "GlobalAveragePool": lambda x: _over_space(reductions.mean, x),
        "GlobalLpPool": _global_norm,
    }
)


@operator("LRN")
def _normalize_locally(x: Data, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Tensor:
    squares = pad_or_crop(x * x, [(size - 1) // 2, size // 2], axes=[1])
    sums = functools.reduce(python.add, (squares[:, k : k + 1 - size or None] for k in _offsets(size)))
    return x / (bias + alpha / size * sums) ** beta


_SOURCES: dict[str, Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]] = {
    "asymmetric": lambda k, scale, old, new: k / scale,
    "half_pixel": lambda k, scale, old, new: (k + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda k, scale, old, new: where(new > 1, (k + 0.5) / scale - 0.5, 0),
    "half_pixel_symmetric": lambda k, scale, old, new: (old - new / scale) / 2 + (k + 0.5) / scale - 0.5,
    "align_corners": lambda k, scale, old, new: where(new > 1, k * (old - 1) / (new - 1), 0),
}
"""Where the new sample `k` lies among the old ones."""
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: ceil(x - 0.5),
    "round_prefer_ceil": lambda x: floor(x + 0.5),
    "floor": floor,
    "ceil": ceil,
}


def _choose(table: dict[str, Any], mode: str) -> Any:
    if mode not in table:
        raise UnsupportedError(f"the mode {mode}")
    return table[mode]


@operator("Resize")
def _resize(
    x: Data,
    roi: Value | None = None,
    scales: Floats = (),
    sizes: Sizes = (),
    axes: Sequence[int] = (),
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    *,
    opset: int,
) -> Tensor:
    if opset < 11:  # The second input was then the scales.
        return _upsample(x, known_numbers(roi), mode)
    if antialias or keep_aspect_ratio_policy != "stretch":
        raise UnsupportedError("antialiasing" if antialias else "a kept aspect ratio")
    a = cubic_coeff_a

    def cubic(d: Tensor) -> Tensor:
        return where(d <= 1, (d - 1) * ((a + 2) * d**2 - d - 1), a * (d - 1) * (d - 2) ** 2)

    for k, axis in enumerate(axes or range(x.ndim)):
        count: Size = sizes[k] if sizes else scaled_size(x.shape[axis], scales[k])
        if count == x.shape[axis] and (sizes or scales[k] == 1):
            continue
        old, new, positions = (
            astype(y, dtype="float64") for y in (shapes.size(x, axis=axis), as_tensor(count), shapes.arange(stop=count))
        )
        scale = new / old if sizes else as_tensor(scales[k])
        sources = _choose(_SOURCES, coordinate_transformation_mode)(positions, scale, old, new)
        if mode == "nearest":
            # A position that should be whole, or a half, may be off by a rounding error.
            x = _samples(x, axis, _choose(_ROUNDINGS, nearest_mode)(floor(sources * 2**30 + 0.5) / 2**30))
            continue
        offsets, kernel = _choose({"linear": ((0, 1), lambda d: 1 - d), "cubic": ((-1, 0, 1, 2), cubic)}, mode)
        places = [floor(sources) + offset for offset in offsets]
        weights = [kernel(abs(sources - place)) for place in places]
        if exclude_outside:
            weights = [w * ((place >= 0) & (place < old)) for w, place in zip(weights, places, strict=True)]
            weights = [w / functools.reduce(python.add, weights) for w in weights]
        pairs = zip(places, weights, strict=True)
        terms = [_samples(x, axis, place) * spread_along(like(w, x), axis, x.ndim) for place, w in pairs]
        x = functools.reduce(python.add, terms)
    return x


def _samples(x: Tensor, axis: int, places: Tensor) -> Tensor:
    return take(x, minimum(clip(astype(places, dtype="int64"), min=0), shapes.size(x, axis=axis) - 1), axis=axis)


@operator("Upsample")
def _upsample(x: Data, scales: Floats, mode: str = "nearest") -> Tensor:
    if min(scales) < 1:
        raise UnsupportedError("a scale below 1 before opset 11")
    return _resize(
        x, None, scales, mode=mode, nearest_mode="floor", coordinate_transformation_mode="asymmetric", opset=11
    )
