"""The generated kernels that are loaded in this process, by their spec."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from gradwire_engine.codegen import disk_cache
from gradwire_engine.codegen.ir import Module
from gradwire_engine.codegen.loop_nest import KernelSpec, write_kernel
from gradwire_engine.codegen.machine import MachineCode, ObjectFile, compile_module
from gradwire_engine.codegen.unrolled import UnrolledSpec, write_unrolled_kernel
from gradwire_engine.core.caching import Cache
from gradwire_engine.core.context import require_blocking

Spec: TypeAlias = KernelSpec | UnrolledSpec

_MAX_CACHED_KERNELS = 1024
# Compiling kernels together saves a third of the time, but one kernel that is in use keeps its whole module loaded.
_KERNELS_PER_MODULE = 16
_PREFIX = "kernel."


class GeneratedKernel(NamedTuple):
    address: int
    code: MachineCode
    """The module that the kernel is in, which this reference keeps loaded."""


_cache = Cache[Spec, GeneratedKernel](_MAX_CACHED_KERNELS)


def get_kernels(specs: Iterable[Spec]) -> dict[Spec, GeneratedKernel]:
    """Return a kernel for each spec: from this process's cache, from the one on disk, or from LLVM."""
    cached = {spec: _cache.get(spec) for spec in dict.fromkeys(specs)}
    kernels = {spec: kernel for spec, kernel in cached.items() if kernel}
    missing = [spec for spec in cached if spec not in kernels]
    for start in range(0, len(missing), _KERNELS_PER_MODULE):
        require_blocking()
        batch = missing[start : start + _KERNELS_PER_MODULE]
        for spec, kernel in zip(batch, _load(batch), strict=True):
            kernels[spec] = _cache[spec] = kernel
    return kernels


def _load(specs: Sequence[Spec]) -> list[GeneratedKernel]:
    keys, modules = zip(*map(_write, specs), strict=True)
    loaded: dict[str, GeneratedKernel] = {}

    def load(file: ObjectFile) -> None:
        code = MachineCode(file)
        loaded.update((name.removeprefix(_PREFIX), GeneratedKernel(at, code)) for name, at in code.addresses.items())

    for key in keys:
        if key not in loaded and (file := disk_cache.read(key)):
            load(file)
    if new := {key: module for key, module in zip(keys, modules, strict=True) if key not in loaded}:
        joined = Module()
        for module in new.values():
            joined.functions |= {function.name: function for function in module.functions.values()}
            joined.declarations |= module.declarations
        load(file := compile_module(joined))
        disk_cache.write(list(new), file)
    return [loaded[key] for key in keys]


def _write(spec: Spec) -> tuple[str, Module]:
    """Return a kernel's key on disk, and a module with its IR, in which the kernel is named for that key."""
    module = Module()
    if isinstance(spec, KernelSpec):
        write_kernel(spec, module, _PREFIX)
    else:
        write_unrolled_kernel(spec, module, _PREFIX)
    key = disk_cache.key_of(module)
    module.functions[_PREFIX].name += key
    return key, module
