"""The generated kernels that are loaded in this process, by their spec."""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from gradwire_engine.codegen.ir import Module
from gradwire_engine.codegen.loop_nest import KernelSpec, write_kernel
from gradwire_engine.codegen.machine import MachineCode
from gradwire_engine.codegen.unrolled import UnrolledSpec, write_unrolled_kernel
from gradwire_engine.core.caching import Cache
from gradwire_engine.core.context import require_blocking

Spec: TypeAlias = KernelSpec | UnrolledSpec

_MAX_CACHED_KERNELS = 1024
# Compiling kernels together saves a third of the time, but one kernel that is in use keeps its whole module loaded.
_KERNELS_PER_MODULE = 16


class GeneratedKernel(NamedTuple):
    address: int
    code: MachineCode
    """The module that the kernel is in, which this reference keeps loaded."""


_cache = Cache[Spec, GeneratedKernel](_MAX_CACHED_KERNELS)


def get_kernels(specs: Iterable[Spec]) -> dict[Spec, GeneratedKernel]:
    """Return a kernel for each spec, and compile those that are not in the cache."""
    cached = {spec: _cache.get(spec) for spec in dict.fromkeys(specs)}
    kernels = {spec: kernel for spec, kernel in cached.items() if kernel}
    missing = [spec for spec in cached if spec not in kernels]
    for start in range(0, len(missing), _KERNELS_PER_MODULE):
        require_blocking()
        named = {f"kernel{k}": spec for k, spec in enumerate(missing[start : start + _KERNELS_PER_MODULE])}
        module = Module()
        for name, spec in named.items():
            if isinstance(spec, KernelSpec):
                write_kernel(spec, module, name)
            else:
                write_unrolled_kernel(spec, module, name)
        code = MachineCode(module)
        for name, spec in named.items():
            kernels[spec] = _cache[spec] = GeneratedKernel(code.addresses[name], code)
    return kernels
