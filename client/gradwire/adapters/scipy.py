"""A session's scalar as an objective for `scipy.optimize`. Only its sparse matrices need SciPy."""

import itertools
import secrets
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from gradwire import input
from gradwire._options import Refs
from gradwire._session import Session
from gradwire.adapters._function import NodeFunction
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.sizes import format_shape, shape_error
from gradwire_server.protocol.serialization import Ref

if TYPE_CHECKING:
    from scipy.optimize import NonlinearConstraint

__all__ = ["Objective"]


class Objective:
    """The scalar `of` as a function of one flat vector, which holds the nodes of `wrt` in order.

    `wrt` defaults to the trainable parameters. Calling the objective returns the value and the gradient, as
    `minimize(..., jac=True)` expects. No call changes the session, and `seed` fixes any random draws, so the same
    vector always gives the same value.
    """

    def __init__(self, session: Session, of: Ref, wrt: Refs | None = None, *, seed: int = 0) -> None:
        function = NodeFunction(session, of, list(session.backward(of).gradients) if wrt is None else wrt)
        self._session = session
        self._of = function.output
        self._seed = seed
        initial = session.tensors(*function.inputs)
        self._shapes = {name: array.shape for name, array in initial.items()}
        self._ends = list(itertools.accumulate(array.size for array in initial.values()))
        self.x0 = self._flatten(initial)
        """The session's values when the objective was made, as a starting point."""

    def __call__(self, x: ArrayLike) -> tuple[float, Array]:
        """Return the value and the gradient at `x`, from one round trip."""
        result = self._session.backward(self._of, list(self._shapes), **self._call_options(x))
        return result.value.item(), self._flatten(result.gradients)

    def value(self, x: ArrayLike) -> float:
        """Return only the value at `x`."""
        return float(self._session.forward(self._of, **self._call_options(x))[self._of].item())

    def gradient(self, x: ArrayLike) -> Array:
        """Return only the gradient at `x`."""
        return self(x)[1]

    def hessp(self, x: ArrayLike, direction: ArrayLike) -> Array:
        """Return the product of the Hessian at `x` with `direction`."""
        return self._flatten(self._session.hvp(self._of, self.split(direction), **self._call_options(x)).products)

    def hess(self, x: ArrayLike) -> Array:
        """Return the Hessian matrix at `x`."""
        result = self._session.hessian(self._of, list(self._shapes), flat=True, **self._call_options(x))
        return result.matrix.astype(float)

    def sparse_hess(self, x: ArrayLike) -> Any:
        """Return the Hessian at `x` as a sparse array, which the method "trust-constr" accepts."""
        result = self._session.hessian(self._of, list(self._shapes), sparse=True, **self._call_options(x))
        return result.sparse.to_scipy().astype(float)

    def constraint(
        self, node: Ref, low: ArrayLike | None = None, high: ArrayLike | None = None, *, sparse: bool = True
    ) -> "NonlinearConstraint":
        """Return the constraint that each element of a node lies between two ends, with its exact derivatives.

        It has a sparse Jacobian and Hessian, which suit "trust-constr". When the Hessian is first used, the session
        gains an input for the multipliers, and their weighted sum. With `sparse=False`, which suits "SLSQP", it has
        only a dense Jacobian.
        """
        from scipy.optimize import NonlinearConstraint

        session, wrt = self._session, list(self._shapes)
        name = NodeFunction(session, node, wrt).output

        def values(x: ArrayLike) -> Array:
            return session.forward(name, **self._call_options(x))[name].astype(float).ravel()

        def jacobian(x: ArrayLike) -> Any:
            matrix = session.jacobian(name, wrt, sparse=True, **self._call_options(x)).sparse.to_scipy().astype(float)
            return matrix if sparse else matrix.toarray()

        shape = session.forward(name, **self._call_options(self.x0))[name].shape
        multipliers = input(f"multipliers_{secrets.token_hex(4)}", shape, dtype=session[name].dtype)
        weighted = (multipliers * session[name]).sum()

        def hessian(x: ArrayLike, weights: ArrayLike) -> Any:
            inputs: dict[Any, ArrayLike] = {**self.split(x), multipliers: np.reshape(weights, shape)}
            result = session.hessian(weighted, wrt, sparse=True, inputs=inputs, seed=self._seed)
            return result.sparse.to_scipy().astype(float)

        ends = (
            np.broadcast_to(far if end is None else end, shape).ravel() for end, far in ((low, -np.inf), (high, np.inf))
        )
        return NonlinearConstraint(values, *ends, jac=jacobian, hess=hessian if sparse else None)  # type: ignore[misc, arg-type]

    def split(self, x: ArrayLike) -> dict[str, Array]:
        """Cut a flat vector into one array for each node, in the form that `session.assign` accepts."""
        vector = np.atleast_1d(np.asarray(x, float))
        if vector.shape != self.x0.shape:
            raise shape_error(f"expected a vector of {len(self.x0)}, got shape {format_shape(vector.shape)}")
        parts = np.split(vector, self._ends[:-1])
        return {name: part.reshape(shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)}

    def _call_options(self, x: ArrayLike) -> dict[str, Any]:
        return {"inputs": self.split(x), "seed": self._seed}

    def _flatten(self, arrays: Mapping[str, Array]) -> Array:
        return np.concatenate([arrays[name].ravel() for name in self._shapes], dtype=float)
