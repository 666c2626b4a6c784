"""The generated kernels that are loaded in this process, by their spec."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeAlias

from gradwire_engine.codegen import disk_cache
from gradwire_engine.codegen.ir import Module
from gradwire_engine.codegen.loop_nest import KernelSpec, write_kernel
from gradwire_engine.codegen.machine import MachineCode, ObjectFile, compile_module
from gradwire_engine.codegen.unrolled import UnrolledSpec, write_unrolled_kernel
from gradwire_engine.core.caching import Cache
from gradwire_engine.core.context import require_blocking
from gradwire_engine.runtime.thread_pool import usable_cores

Spec: TypeAlias = KernelSpec | UnrolledSpec

_MAX_CACHED_KERNELS = 1024
# Compiling kernels together saves a third of the time, but one kernel that is in use keeps its whole module loaded.
_KERNELS_PER_MODULE = 16
_MAX_THREADS = 4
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
    threads = min(usable_cores(), _MAX_THREADS) if missing else 1
    for start in range(0, len(missing), threads * _KERNELS_PER_MODULE):
        require_blocking()
        batch = missing[start : start + threads * _KERNELS_PER_MODULE]
        for spec, kernel in zip(batch, _load(batch, threads), strict=True):
            kernels[spec] = _cache[spec] = kernel
    return kernels


def _load(specs: Sequence[Spec], threads: int) -> list[GeneratedKernel]:
    keys, modules = zip(*map(_write, specs), strict=True)
    loaded: dict[str, GeneratedKernel] = {}
    for key in keys:
        if key not in loaded and (file := disk_cache.read(key)):
            loaded |= _load_file(file)
    new = {key: module for key, module in zip(keys, modules, strict=True) if key not in loaded}
    shares: list[dict[str, Module]] = [{} for _ in range(min(threads, len(new)))]
    for key in sorted(new, key=lambda key: -new[key].length):
        min(shares, key=lambda share: sum(module.length for module in share.values()))[key] = new[key]
    with ThreadPoolExecutor(threads, "gradwire-llvm") as executor:
        for found in (executor.map if len(shares) > 1 else map)(_compile, shares):
            loaded |= found
    return [loaded[key] for key in keys]


def _compile(modules: Mapping[str, Module]) -> dict[str, GeneratedKernel]:
    joined = Module()
    for module in modules.values():
        joined.functions |= {function.name: function for function in module.functions.values()}
        joined.declarations |= module.declarations
    kernels = _load_file(file := compile_module(joined))
    disk_cache.write(list(modules), file)
    return kernels


def _load_file(file: ObjectFile) -> dict[str, GeneratedKernel]:
    code = MachineCode(file)
    return {name.removeprefix(_PREFIX): GeneratedKernel(address, code) for name, address in code.addresses.items()}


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
