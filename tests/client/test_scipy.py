"""The adapter for SciPy."""

import numpy as np
import pytest
from scipy import optimize

import gradwire as gw
from gradwire.adapters.scipy import Objective
from support.graphs import assert_close


def test_scipy_s_checker_and_solvers_take_an_objective(client, rng):
    w, c = gw.parameter("w", np.zeros((2, 2)), sparse=True), gw.parameter("c", 0.0)
    flat = gw.concat(gw.reshape(w, shape=[4]), c[None])
    loss = gw.sum(100 * (flat[1:] - flat[:-1] ** 2) ** 2 + (1 - flat[:-1]) ** 2)
    with client.session(loss) as session:
        f, x = Objective(session, loss, [w, c]), rng.random(5)
        assert optimize.check_grad(f.value, f.gradient, x) < 1e-4
        assert_close(f.hessp(x, x), optimize.rosen_hess_prod(x, x))
        assert_close(f.hess(x), optimize.rosen_hess(x))
        f = Objective(session, loss)
        best = optimize.minimize(f, f.x0, jac=True, hessp=f.hessp, method="trust-ncg", tol=1e-10)
        assert_close(f.split(best.x)["w"], np.ones((2, 2)), 1e-7)
        assert not session.tensors()["w"].any()


@pytest.mark.parametrize("method", ["trust-constr", "SLSQP"])
def test_constraints_come_with_sparse_derivatives(client, method):
    x = gw.parameter("x", np.full((3, 2), 0.5))
    loss, lengths = gw.sum(x[:, 0] + x[:, 1]), gw.sum(x**2, axis=1)
    with client.session(loss) as session:
        f = Objective(session, loss)
        circles = f.constraint(lengths, high=[2, 8, 18], sparse=method != "SLSQP")
        hessian = {} if method == "SLSQP" else {"hess": f.sparse_hess}
        best = optimize.minimize(f, f.x0, jac=True, method=method, constraints=circles, tol=1e-10, **hessian)
        assert_close(best.x, [-1, -1, -2, -2, -3, -3], 1e-4)
        assert f.constraint(lengths).jac(best.x).nnz == 6
        assert_close(f.constraint(lengths).hess(best.x, [0, 1, 2]).toarray(), np.diag([0, 0, 2, 2, 4, 4]))
