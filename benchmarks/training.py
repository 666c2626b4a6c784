"""Jobs, wire included, beside the same loops in this process: `training.py [--compile] [--chart] [WORD...]`."""

import functools
import statistics
import sys
from pathlib import Path

import with_gradwire
import with_jax
import with_pytorch
from chart import draw
from harness import heading, in_turns, row, seconds, server
from workloads import WORKLOADS, Workload

import gradwire as gw

CHART = Path(__file__).parent.parent / "docs" / "performance.svg"


def measure(client: gw.Client, work: Workload, with_compile: bool) -> tuple[dict[str, float], dict[str, float]]:
    """Seconds to the first step's end, and seconds a step."""
    runs = {}

    def start(name: str) -> None:
        runs[name] = with_gradwire.job(client, work) if name == "gradwire" else with_jax.loop(work, inside=False)
        runs[name](1)

    first = {name: seconds(functools.partial(start, name)) for name in ("gradwire", "jax.jit")}
    runs |= {"JAX loop": with_jax.loop(work, inside=True), "PyTorch": with_pytorch.loop(work)}
    if with_compile:
        runs["torch.compile"] = with_pytorch.loop(work, compiled=True)
    return first, in_turns(runs, 5, 0.5)


def main(*arguments: str) -> None:
    words = [word for word in arguments if not word.startswith("--")]
    names = [name for name in WORKLOADS if not words or any(word in name for word in words)]
    firsts, steps, leads = {}, {}, []
    with server() as client:
        for name in names:
            firsts[name], steps[name] = measure(client, WORKLOADS[name](), "--compile" in arguments)
            if not leads:
                heading(["µs a step", *steps[name], "Lead over the fastest"])
            ours, *theirs = steps[name].values()
            leads.append(min(theirs) / ours)
            row(name, *(time * 1e6 for time in steps[name].values()), leads[-1])
    row("Geometric mean", *[""] * len(steps[names[0]]), statistics.geometric_mean(leads))

    heading(["ms to the first step's end", "gradwire", "jax.jit", "Lead"])
    leads = [first["jax.jit"] / first["gradwire"] for first in firsts.values()]
    for (name, first), lead in zip(firsts.items(), leads, strict=True):
        row(name, *(time * 1e3 for time in first.values()), lead)
    row("Geometric mean", "", "", statistics.geometric_mean(leads))
    if "--chart" in arguments:
        draw(steps, CHART)


if __name__ == "__main__":
    main(*sys.argv[1:])
