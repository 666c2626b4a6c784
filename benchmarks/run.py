"""Runs every benchmark, and prints the tables of docs/performance.md: `run.py [--compile] [--chart]`."""

import os
import subprocess
import sys
from pathlib import Path

from harness import kernel_cache

SCRIPTS = (
    "training",
    "tables",
    "derivatives",
    "control_flow",
    "recurrences",
    "imported",
    "odes",
    "sparse",
    "sampling",
    "round_trips",
    "callers",
    "durability",
    "start_up",
    "compiling",
    "memory",
    "load",
)

if __name__ == "__main__":
    for name in SCRIPTS:  # each gets its own process, so that one's threads cannot disturb the next
        with kernel_cache() as variables:
            command = [sys.executable, Path(__file__).with_name(f"{name}.py"), *sys.argv[1:]]
            subprocess.run(command, check=True, env=os.environ | variables)
