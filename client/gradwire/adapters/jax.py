"""A session's node as a JAX function, whose values and gradients come from callbacks to the server."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradwire._dependencies import optional_imports
from gradwire._options import Refs
from gradwire._session import Session
from gradwire.adapters._function import NodeFunction
from gradwire_engine.core.dtypes import Array
from gradwire_server.protocol.serialization import Ref

with optional_imports("gradwire.adapters.jax", package="jax"):
    import jax
    import jax.numpy as jnp

__all__ = ["function"]

_callback = functools.partial(jax.pure_callback, vmap_method="sequential")


def function(session: Session, of: Ref, inputs: Refs, *, seed: int = 0) -> Callable[..., jax.Array]:
    """Return a function that computes `of` from one array for each of `inputs`, for use under `jit`, `grad` and `vmap`.

    JAX assumes that the function is pure. `seed` therefore fixes its random draws, and you should leave the session's
    other values as they are. It can be differentiated once, in reverse mode.
    """
    remote = NodeFunction(session, of, inputs)

    def fetch_value(*arrays: Array) -> Array:
        values = remote.bind([np.asarray(array) for array in arrays])
        return session.forward(remote.output, inputs=values, seed=seed)[remote.output]

    def fetch_gradients(cotangent: Array, *arrays: Array) -> list[Array]:
        values = remote.bind([np.asarray(array) for array in arrays])
        result = session.backward(
            remote.output, remote.float_inputs, cotangent=np.asarray(cotangent), inputs=values, seed=seed
        )
        return [result.gradients[name].astype(values[name].dtype) for name in remote.float_inputs]

    @functools.cache
    def infer_shape(*input_shapes: tuple[int, ...]) -> tuple[Any, ...]:
        """Return the output's shape, which JAX needs while tracing. If it has named sizes, a call on zeros finds it."""
        if all(isinstance(size, int) for size in remote.output_info.shape):
            return tuple(remote.output_info.shape)
        return fetch_value(*map(np.zeros, input_shapes)).shape

    def forward(*arrays: Any) -> jax.Array:
        dtype = jax.dtypes.canonicalize_dtype(remote.output_info.dtype)
        result_type = jax.ShapeDtypeStruct(infer_shape(*(array.shape for array in arrays)), dtype)
        return _callback(lambda *values: fetch_value(*values).astype(dtype), result_type, *arrays)

    def backward(arrays: Sequence[Any], cotangent: jax.Array) -> tuple[jax.Array | None, ...]:
        values = remote.bind(arrays)
        types = [jax.ShapeDtypeStruct(values[name].shape, values[name].dtype) for name in remote.float_inputs]
        gradients = dict(zip(remote.float_inputs, _callback(fetch_gradients, types, cotangent, *arrays), strict=True))
        return tuple(map(gradients.get, remote.inputs))

    differentiable = jax.custom_vjp(forward)
    differentiable.defvjp(lambda *arrays: (forward(*arrays), arrays), backward)

    def call(*arguments: Any) -> jax.Array:
        arrays = remote.bind([jnp.asarray(argument) for argument in arguments])
        for name in remote.float_inputs:
            arrays[name] = arrays[name] * 1.0  # promotes an integer argument, whose gradient would be truncated
        return jnp.asarray(differentiable(*arrays.values()))

    return call
