"""Basic layers."""

import math
from dataclasses import KW_ONLY

from pydantic import NonNegativeInt, PositiveInt

from gradwire_engine.core.initializers import Normal, Uniform
from gradwire_engine.core.layer import Layer
from gradwire_engine.core.scope import current_scope
from gradwire_engine.core.sizes import Size
from gradwire_engine.core.tensor import Operand, Tensor
from gradwire_engine.ops.bags import BagMode, embedding_bag
from gradwire_engine.ops.indexing import embedding
from gradwire_engine.ops.networks import dropout, linear
from gradwire_engine.ops.operands import Probability, as_float, require_rank, size_or_one


def fan_in_uniform(fan_in: Size) -> Uniform:
    """Return PyTorch's default initializer for weights and biases."""
    bound = 1 / math.sqrt(size_or_one(fan_in) or 1)
    return Uniform(a=-bound, b=bound)


def apply_dense(layer: Layer, prefix: str, x: Tensor, out_features: Size, has_bias: bool = True) -> Tensor:
    """Apply an affine map to `x`, declaring its `weight` and `bias` in `layer` under this prefix."""
    in_features = require_rank(x, 1).shape[-1]
    init = fan_in_uniform(in_features)
    weight = layer.parameter(f"{prefix}weight", [out_features, in_features], init, x.dtype)
    bias = layer.parameter(f"{prefix}bias", [out_features], init, x.dtype) if has_bias else None
    return linear(x, weight, bias)


class Linear(Layer):
    """`x @ weight.T + bias`, where `weight` has shape [out_features, the last size of `x`]."""

    out_features: PositiveInt
    bias: bool = True

    def __call__(self, x: Operand) -> Tensor:
        return apply_dense(self, "", as_float(x), self.out_features, self.bias)


class Embedding(Layer):
    """Looks up the rows of a table, `weight`, at integer indices. If `sparse` is true, a step updates only the rows
    that were looked up. The row `padding_idx` starts as zeros, and gets no gradient.
    """

    infers_input = False

    num_embeddings: NonNegativeInt
    embedding_dim: PositiveInt
    sparse: bool = False
    _: KW_ONLY
    padding_idx: int | None = None

    def __call__(self, indices: Operand) -> Tensor:
        shape = [self.num_embeddings, self.embedding_dim]
        weight = self.parameter(
            "weight", shape, Normal(), current_scope().float_type, sparse=self.sparse, zero_row=self.padding_idx
        )
        return embedding(indices, weight, padding_idx=self.padding_idx)


class EmbeddingBag(Layer):
    """Applies the op `embedding_bag` to a table, `weight`, which is like an Embedding's. The row `padding_idx` is never
    used, and starts like the others.
    """

    infers_input = False

    num_embeddings: NonNegativeInt
    embedding_dim: PositiveInt
    _: KW_ONLY  # PyTorch has other arguments in the next positions.
    mode: BagMode = "mean"
    sparse: bool = False
    include_last_offset: bool = False
    padding_idx: int | None = None

    def __call__(
        self, indices: Operand, offsets: Operand | None = None, per_sample_weights: Operand | None = None
    ) -> Tensor:
        shape = [self.num_embeddings, self.embedding_dim]
        return embedding_bag(
            indices,
            self.parameter("weight", shape, Normal(), current_scope().float_type, sparse=self.sparse),
            offsets,
            per_sample_weights,
            mode=self.mode,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )


class Dropout(Layer):
    """The op `dropout` as a layer. It has no parameters."""

    infers_input = False

    p: Probability = 0.5

    def __call__(self, x: Operand) -> Tensor:
        return dropout(x, p=self.p)
