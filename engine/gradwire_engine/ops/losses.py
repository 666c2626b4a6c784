"""Losses. `reduction` is "mean", "sum" or "none". Classes lie along `axis`, where PyTorch has 1."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from pydantic import PositiveFloat

from gradwire_engine.core.dtypes import FLOATS
from gradwire_engine.core.operation import op
from gradwire_engine.core.sizes import (
    broadcast_shapes,
    format_shape,
    normalize_axis,
    pad_shape,
    shape_error,
    shapes_differ,
)
from gradwire_engine.core.tensor import Operand, Tensor
from gradwire_engine.ops.arithmetic import clip
from gradwire_engine.ops.indexing import gather_rows
from gradwire_engine.ops.logic import where
from gradwire_engine.ops.operands import (
    Probability,
    as_dtype,
    as_float,
    as_integers,
    promote_float,
    require_rank,
    size_or_one,
)
from gradwire_engine.ops.reductions import ExpSum, max_shift, mean, sum
from gradwire_engine.primitives import elementwise
from gradwire_engine.primitives.indexing import Iota, check_indices
from gradwire_engine.primitives.layout import move_axis

Reduction: TypeAlias = Literal["mean", "sum", "none"]


def _reduce(losses: Tensor, reduction: Reduction) -> Tensor:
    if reduction == "none":
        return losses
    return mean(losses) if reduction == "mean" else sum(losses)


def _promote_pair(prediction: Operand, target: Operand) -> list[Tensor]:
    """Convert both to floats. One may broadcast to the other, but not both, as [n, 1] and [n] would by mistake."""
    prediction, target = promote_float(prediction, target)
    shape = broadcast_shapes(prediction.shape, target.shape)

    def is_broadcast(x: Tensor) -> bool:
        return any(own == 1 and size != 1 for own, size in zip(pad_shape(x.shape, len(shape)), shape, strict=True))

    if is_broadcast(prediction) and is_broadcast(target):
        raise shape_error(
            f"the prediction has shape {format_shape(prediction.shape)} and the target {format_shape(target.shape)}, "
            "which would compare every prediction with every target; give them one shape, as with [:, 0] or [:, None]"
        )
    return [prediction, target]


@op("mse")
def mse_loss(prediction: Operand, target: Operand, *, reduction: Reduction = "mean") -> Tensor:
    """The squared error."""
    prediction, target = _promote_pair(prediction, target)
    return _reduce((prediction - target) ** 2, reduction)


@op("mae")
def l1_loss(prediction: Operand, target: Operand, *, reduction: Reduction = "mean") -> Tensor:
    """The absolute error."""
    prediction, target = _promote_pair(prediction, target)
    return _reduce(abs(prediction - target), reduction)


@op()
def huber_loss(
    prediction: Operand, target: Operand, *, delta: PositiveFloat = 1.0, reduction: Reduction = "mean"
) -> Tensor:
    """Half the squared error where the error is within `delta`, and a linear continuation beyond it."""
    prediction, target = _promote_pair(prediction, target)
    error = prediction - target
    return _reduce(where(abs(error) < delta, error**2 / 2, delta * (abs(error) - delta / 2)), reduction)


@op("bce")
def binary_cross_entropy(prediction: Operand, target: Operand, *, reduction: Reduction = "mean") -> Tensor:
    """The binary cross entropy of predicted probabilities. As in PyTorch, each logarithm is clipped at -100."""
    p, target = _promote_pair(prediction, target)
    return _reduce(
        -target * clip(elementwise.log(p), min=-100) - (1 - target) * clip(elementwise.log1p(-p), min=-100), reduction
    )


@op()
def kl_div(log_p: Operand, q: Operand, *, reduction: Reduction | Literal["batchmean"] = "batchmean") -> Tensor:
    """The Kullback-Leibler divergence: `q * (log(q) - log_p)`, and 0 where `q` is 0. "batchmean" divides the sum by the
    size of the first axis.
    """
    log_p, q = _promote_pair(log_p, q)
    losses = elementwise.chain(q, elementwise.log(q) - log_p)
    if reduction == "batchmean":
        return sum(losses) / (size_or_one(losses.shape[0]) if losses.shape else 1)
    return _reduce(losses, reduction)


@op("bce_with_logits")
def binary_cross_entropy_with_logits(logits: Operand, target: Operand, *, reduction: Reduction = "mean") -> Tensor:
    """The binary cross entropy of `sigmoid(logits)`, without overflow."""
    logits, target = _promote_pair(logits, target)
    # The loss is the same for (-logits, 1 - target). Making the logit negative keeps the softplus small, so that a
    # confident, correct prediction loses no digits to cancellation.
    is_positive = logits > 0
    logits, target = where(is_positive, -logits, logits), where(is_positive, 1 - target, target)
    return _reduce(elementwise.softplus(logits) - elementwise.chain(logits, target), reduction)


def _classes_last(scores: Operand, axis: int, weight: Operand | None) -> tuple[Tensor, Tensor | None]:
    """Return the scores with their classes along the last axis, and the classes' weights in the same type."""
    scores = require_rank(as_float(scores), 1)
    scores = move_axis(scores, normalize_axis(axis, scores.ndim), -1)
    weights = None if weight is None else as_dtype(weight, scores.dtype)
    if weights is not None and shapes_differ(weights.shape, scores.shape[-1:]):
        raise shape_error(f"weight must have shape [{scores.shape[-1]}], got {format_shape(weights.shape)}")
    return scores, weights


def _class_loss(
    scores: Tensor,
    labels: Operand,
    weights: Tensor | None,
    ignore_index: int,
    reduction: Reduction,
    loss_of: Callable[[Tensor, Tensor | int], Tensor],
) -> Tensor:
    """Reduce the rows' losses, where `loss_of` turns a row's score and weight at its label into its loss."""
    labels = as_integers(labels, "class labels")
    classes = scores.shape[-1]
    if shapes_differ(labels.shape, scores.shape[:-1]):
        raise shape_error(f"labels must have shape {format_shape(scores.shape[:-1])}, got {format_shape(labels.shape)}")
    is_counted = labels != ignore_index
    labels = check_indices(where(is_counted, labels, 0), classes, wraps=False, noun="class label")
    is_label = elementwise.cast(labels, "int32")[..., None] == elementwise.cast(Iota(classes)(), "int32")
    label_scores = sum(where(is_label, scores, 0), axis=-1, keepdims=True)
    label_weights = None if weights is None else gather_rows(weights, labels)
    losses = where(
        is_counted, loss_of(label_scores, 1 if label_weights is None else label_weights[..., None])[..., 0], 0
    )
    if reduction != "mean":
        return _reduce(losses, reduction)
    return sum(losses) / sum(is_counted if label_weights is None else where(is_counted, label_weights, 0))


@op()
def nll_loss(
    log_p: Operand,
    labels: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    axis: int = -1,
) -> Tensor:
    """The negative log-likelihood: `-log_p` at each label. Labels equal to `ignore_index` do not count. With a `weight`
    for each class, the mean is a weighted one.
    """
    log_p, weights = _classes_last(log_p, axis, weight)
    return _class_loss(log_p, labels, weights, ignore_index, reduction, lambda score, factor: -score * factor)


@op()
def cross_entropy(
    logits: Operand,
    labels: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int = -100,
    label_smoothing: Probability = 0.0,
    reduction: Reduction = "mean",
    axis: int = -1,
) -> Tensor:
    """`-log(softmax(logits))` at each integer label. Float labels with the logits' shape are class probabilities, which
    weight the classes. `weight` has a factor for each class, as in PyTorch.
    """
    logits, weights = _classes_last(logits, axis, weight)
    shifted = logits - max_shift(logits, -1)
    log_softmax = ExpSum.from_shifted(shifted, -1).log_softmax

    def weighted() -> Tensor:
        return log_softmax(shifted) if weights is None else elementwise.chain(weights, log_softmax(shifted))

    def smooth(losses: Tensor) -> Tensor:
        if not label_smoothing:
            return losses
        return (1 - label_smoothing) * losses - label_smoothing * mean(weighted(), axis=-1, keepdims=True)

    if not (isinstance(labels, Tensor) and labels.dtype in FLOATS and labels.ndim == logits.ndim):
        return _class_loss(
            shifted,
            labels,
            weights,
            ignore_index,
            reduction,
            lambda score, factor: smooth(-log_softmax(score) * factor),
        )
    labels = move_axis(labels, axis, -1)
    if shapes_differ(labels.shape, logits.shape):
        raise shape_error(
            f"class probabilities must have shape {format_shape(logits.shape)}, got {format_shape(labels.shape)}"
        )
    losses = -sum(elementwise.chain(*promote_float(labels, weighted())), axis=-1, keepdims=True)
    return _reduce(smooth(losses)[..., 0], reduction)
