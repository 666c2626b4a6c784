"""How soon a server is ready, and how soon it answers for a formula that it has never seen."""

import functools
import statistics
import time

import numpy as np
from harness import seconds, server

FUNCTIONS = ["sin", "cos", "tanh", "exp", "log1p", "sigmoid", "softplus", "sqrt", "atan", "erf"]


def main() -> None:
    rng = np.random.default_rng(0)
    readiness = []
    for _ in range(6):
        start = time.perf_counter()
        with server():
            readiness.append(time.perf_counter() - start)
    del readiness[0]  # it may have filled the kernel cache
    print(f"ready: median {statistics.median(readiness):.2f} s, worst {max(readiness):.2f} s")
    with server() as client:
        for label, point in (("a vector", rng.random(1000)), ("a scalar", 0.5)):
            times = []
            for _ in range(20):
                a, b, c, d, e = rng.choice(FUNCTIONS, 5)
                expr = f"sum({a}(x) * {b}(x) / (2 + {c}({d}(x))) - {e}(x))"
                nodes = [{"name": "x", "op": "parameter", "value": point}, {"name": "y", "expr": expr}]
                times.append(seconds(functools.partial(client.backward, "y", nodes=nodes)) * 1e3)
            print(f"new formula of {label}: median {statistics.median(times):.0f} ms, worst {max(times):.0f} ms")


if __name__ == "__main__":
    main()
