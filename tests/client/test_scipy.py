"""The adapter for SciPy."""

import numpy as np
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
