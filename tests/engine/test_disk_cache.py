"""Generated kernels outlive the process that compiled them, and no state of their folder changes a result."""

import os
import subprocess
import sys

import numpy as np
import pytest
from llvmlite.binding import ffi
from scipy import special

from gradwire_engine.codegen import disk_cache, kernel_cache
from gradwire_engine.codegen.machine import compile_module
from gradwire_engine.core.caching import Cache
from gradwire_engine.model import execution
from support.graphs import assert_close, value

X = np.linspace(0.1, 0.9, 30)


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Return a function that evaluates a formula as a new process would, and counts the kernels that it compiles."""
    monkeypatch.setattr(disk_cache, "FOLDER", tmp_path / "generated")
    monkeypatch.setattr(disk_cache, "_room", 0)

    def count(expr="sum(erfinv(x)) * exp(x)", expected=special.erfinv(X).sum() * np.exp(X)):  # noqa: B008
        compiled = []
        monkeypatch.setattr(kernel_cache, "compile_module", lambda x: compiled.append(x) or compile_module(x))
        monkeypatch.setattr(kernel_cache, "_cache", Cache(100))
        monkeypatch.setattr(execution, "_programs", Cache(100))
        assert_close(value(expr, x=X), expected)
        return sum(name.startswith("kernel") for module in compiled for name in module.functions)

    return count


def test_a_kernel_is_compiled_once_whichever_kernels_it_came_with(compilations):
    assert (compilations(), compilations()) == (2, 0)
    assert compilations("sum(erfinv(x))", special.erfinv(X).sum()) == 0
    assert compilations("sum(erfinv(x)) * sin(x)", special.erfinv(X).sum() * np.sin(X)) == 1


def test_another_processor_has_its_own_kernels(compilations, monkeypatch):
    compilations()
    monkeypatch.setattr(disk_cache, "describe_target", lambda: "another")
    assert compilations() == 2


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-9], lambda x: x[:400] + bytes(200) + x[600:]])
def test_a_damaged_file_is_compiled_again_and_replaced(compilations, damage):
    compilations()
    for path in disk_cache.FOLDER.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert (compilations(), compilations()) == (2, 0)


def test_a_folder_that_cannot_be_made_only_costs_time(compilations):
    disk_cache.FOLDER.touch()
    assert (compilations(), compilations()) == (2, 2)


def test_the_folder_stays_within_its_limit_and_keeps_what_is_used(compilations, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 40_000)
    compilations()
    for name in ("sin", "cos", "tan", "exp", "log", "sqrt", "tanh", "sinh", "cosh", "log1p", "expm1"):
        assert compilations(f"{name}(x)", getattr(np, name)(X)) == 1
        assert compilations() == 0
        assert sum(path.stat().st_size for path in disk_cache.FOLDER.iterdir()) <= 40_000
    assert compilations("sin(x)", np.sin(X)) == 1


def test_llvmlite_still_offers_the_call_that_lets_threads_compile_at_once():
    assert callable(ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn)


def test_a_first_start_says_that_it_compiles_and_a_later_one_mends_numbas_files(tmp_path):
    def start():
        command = [sys.executable, "-c", "import gradwire_engine.runtime.runner"]
        variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.run(command, env=variables, capture_output=True, check=True).stderr

    assert b"compiling the kernels" in start()
    _, first, *_ = sorted(tmp_path.rglob("*.nbc"))
    first.write_bytes(damaged := first.read_bytes()[:-300])
    assert start() == b""
    assert first.read_bytes() != damaged
