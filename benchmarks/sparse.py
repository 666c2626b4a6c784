"""Measures sparse Jacobians, and times a control problem and a bundle adjustment beside CasADi with Ipopt."""

import statistics
from collections.abc import Callable

import casadi
import numpy as np
from harness import fresh_client, print_heading, print_row, repeater, time_call, time_interleaved
from scipy.spatial.transform import Rotation

import gradwire as gw
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.derivatives import sparse_derivative
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import forward

STEPS = 10_000
CAMERAS, POINTS, VIEWS_PER_POINT = 30, 5000, 5
QUIET = {"ipopt.print_level": 0, "ipopt.sb": "yes", "print_time": False}
RUNS = 5


def banded(rows: int) -> Model:
    nodes = [
        {"name": "x", "op": "parameter", "value": -np.ones(rows + 2)},
        {"name": "r", "expr": "(3 - 2 * x[1:-1]) * x[1:-1] - x[:-2] - 2 * x[2:] + 1"},
    ]
    return Model(Graph(nodes))


def measure_jacobians() -> None:
    def jacobian(model: Model) -> object:
        return sparse_derivative(model, "r", None, Feed(), is_hessian=False)

    jacobian(banded(100))  # This loads SciPy and compiles the kernels.
    print_heading(["Rows", "ms for the first call", "ms for a later one", "In evaluations"])
    for rows in (10**4, 10**5, 10**6):
        model = banded(rows)
        first = time_call(lambda: jacobian(model))  # noqa: B023 - called at once
        calls = {"value": lambda m=model: forward(m, ["r"], Feed()), "jacobian": lambda m=model: jacobian(m)}
        times = time_interleaved({name: repeater(call) for name, call in calls.items()})
        print_row(rows, 1e3 * first, 1e3 * times["jacobian"], times["jacobian"] / times["value"])


# A mass is moved by 1 in time 1, from rest to rest, with the least squared force. A pendulum's has gravity and a limit.


def control_by_gradwire(client: gw.Client, gravity: float, limit: float) -> float:
    p, v, u = (gw.parameter(name, np.zeros(STEPS + (name != "u"))) for name in "pvu")
    force = u - gravity * gw.sin(3 * p[1:]) if gravity else u
    equations = gw.concat(
        p[1:] - p[:-1] - (v[1:] + v[:-1]) / (2 * STEPS),
        v[1:] - v[:-1] - force / STEPS,
        gw.stack(p[0], v[0], p[-1] - 1, v[-1]),
    )
    loss = gw.mean(u**2)
    with client.session(loss, equations, durable=False) as session:
        best = session.minimize(loss, constraints={equations: (0, 0)}, bounds={u: (-limit, limit)})
    assert best.converged
    return best.loss


def control_by_casadi(gravity: float, limit: float) -> float:
    x = casadi.MX.sym("x", 3 * STEPS + 2)
    p, v, u = casadi.vertsplit(x, [0, STEPS + 1, 2 * STEPS + 2, x.numel()])
    force = u - gravity * casadi.sin(3 * p[1:]) if gravity else u
    equations = casadi.vertcat(
        p[1:] - p[:-1] - (v[1:] + v[:-1]) / (2 * STEPS), v[1:] - v[:-1] - force / STEPS, p[0], v[0], p[-1] - 1, v[-1]
    )
    solver = casadi.nlpsol("control", "ipopt", {"x": x, "f": casadi.sumsqr(u) / STEPS, "g": equations}, QUIET)
    high = np.append(np.full(2 * STEPS + 2, np.inf), np.full(STEPS, limit))
    return float(solver(x0=0, lbg=0, ubg=0, lbx=-high, ubx=high)["f"])


class Scene:
    """Cameras around a cloud of points. A camera is a rotation vector and a shift, and the first two are known."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        points = rng.uniform(-1, 1, (POINTS, 3))
        cameras = np.hstack([rng.normal(0, 0.5, (CAMERAS, 3)), rng.normal([0, 0, 6], 0.5, (CAMERAS, 3))])
        self.point = np.repeat(np.arange(POINTS), VIEWS_PER_POINT)
        self.camera = rng.random((POINTS, CAMERAS)).argsort()[:, :VIEWS_PER_POINT].ravel()
        seen = Rotation.from_rotvec(cameras[self.camera, :3]).apply(points[self.point]) + cameras[self.camera, 3:]
        self.pixels = 500 * seen[:, :2] / seen[:, 2:] + rng.normal(0, 0.5, (len(seen), 2))
        self.points = points + rng.normal(0, 0.05, points.shape)
        is_known = np.arange(CAMERAS)[:, None] < 2
        self.cameras = cameras + rng.normal(0, 0.02, cameras.shape) * ~is_known
        self.bounds = np.where(is_known, cameras, -np.inf), np.where(is_known, cameras, np.inf)

    def misfits(self, camera, point, pixel, library):  # type: ignore[no-untyped-def]
        """Rotate by the Rodrigues formula. Each argument is a list of columns; `library` is gradwire or CasADi."""
        angle = library.sqrt(sum(w * w for w in camera[:3]))
        axis, cos, sin = [w / angle for w in camera[:3]], library.cos(angle), library.sin(angle)
        along = sum(a * x for a, x in zip(axis, point, strict=True)) * (1 - cos)
        cross = [axis[k - 2] * point[k - 1] - axis[k - 1] * point[k - 2] for k in range(3)]
        seen = [point[k] * cos + cross[k] * sin + axis[k] * along + camera[3 + k] for k in range(3)]
        return [500 * seen[k] / seen[2] - pixel[k] for k in range(2)]

    def by_gradwire(self, client: gw.Client) -> float:
        cameras, points = gw.parameter("cameras", self.cameras), gw.parameter("points", self.points)
        camera, point = (gw.input(name, value=getattr(self, name), dtype="int64") for name in ("camera", "point"))
        tables = cameras[camera], points[point], gw.input("pixels", value=self.pixels)
        columns = ([x[:, k] for k in range(width)] for x, width in zip(tables, (6, 3, 2), strict=True))
        residuals = gw.stack(*self.misfits(*columns, gw))
        with client.session(residuals, durable=False) as session:
            fit = session.least_squares(residuals, bounds={cameras: self.bounds})
        assert fit.converged
        return fit.rss

    def by_casadi(self) -> float:
        """Ipopt gets the Gauss-Newton Hessian, with which it is quicker than with the exact one."""
        x = casadi.MX.sym("x", self.cameras.size + self.points.size)
        camera = [x[(6 * self.camera + k).tolist()] for k in range(6)]
        point = [x[(self.cameras.size + 3 * self.point + k).tolist()] for k in range(3)]
        residuals = casadi.vertcat(*self.misfits(camera, point, list(map(casadi.DM, self.pixels.T)), casadi))
        jacobian, weight, none = casadi.jacobian(residuals, x), casadi.MX.sym("weight"), casadi.MX.sym("none", 0)
        hessian = casadi.Function(
            "h", [x, casadi.MX.sym("p", 0), weight, none], [casadi.triu(2 * weight * jacobian.T @ jacobian)]
        )
        solver = casadi.nlpsol("scene", "ipopt", {"x": x, "f": casadi.sumsqr(residuals)}, QUIET | {"hess_lag": hessian})
        low, high = (
            np.append(end, np.full(self.points.size, far))
            for end, far in zip(self.bounds, (-np.inf, np.inf), strict=True)
        )
        return float(solver(x0=np.append(self.cameras, self.points), lbx=low, ubx=high)["f"])


def compare(name: str, ours: Callable[[gw.Client], float], theirs: Callable[[], float]) -> None:
    """Each of gradwire's first runs is on a new server, which has solved only a tiny problem of another form."""
    times: list[tuple[float, float, float]] = []
    for _ in range(RUNS):
        with fresh_client() as client:
            x = gw.parameter("x", 1)
            client.session(x**4).minimize(x**4, constraints={x: (1, 2)})
            client.session(x**4).least_squares(x**4 - 2)
            times.append((time_call(lambda: ours(client)), time_call(lambda: ours(client)), time_call(theirs)))
            np.testing.assert_allclose(ours(client), theirs(), rtol=1e-5)
    first, again, peer = (statistics.median(column) for column in zip(*times, strict=True))
    print_row(name, first, again, peer, peer / first, peer / again)


def main() -> None:
    measure_jacobians()
    print_heading(["s from model to answer", "gradwire", "Again", "CasADi", "Lead", "Lead again"])
    for name, settings in {
        "A mass": (0, np.inf),
        "A mass, with a limit": (0, 5),
        "A pendulum, with a limit": (4, 7),
    }.items():
        compare(
            name, lambda client, s=settings: control_by_gradwire(client, *s), lambda s=settings: control_by_casadi(*s)
        )
    scene = Scene()
    compare("Bundle adjustment", scene.by_gradwire, scene.by_casadi)


if __name__ == "__main__":
    main()
