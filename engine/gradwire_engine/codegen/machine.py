"""Compiles LLVM IR for this processor and loads it. The code is freed along with the last program that uses it."""

import ctypes
import functools
import importlib
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import llvmlite.binding as llvm
from llvmlite.binding import ffi
from numba.extending import get_cython_function_address

from gradwire_engine.codegen.ir import Module

_SCIPY_SPECIAL = "scipy.special.cython_special"  # It is loaded on first use.
_lock = threading.Lock()
_idle_machines: list[llvm.TargetMachine] = []


@dataclass(frozen=True)
class VectorUnit:
    """The vector unit that code is written for. Any choice runs anywhere; the host's own is the fastest."""

    width: int
    """The width of a vector register, in bytes."""
    registers: int

    @property
    def has_mask_registers(self) -> bool:
        """Whether a masked load costs no more than a plain one, as with AVX-512."""
        return self.width == 64


@functools.cache
def host_vectors() -> VectorUnit:
    features = llvm.get_host_cpu_features()
    if features.get("avx512f"):
        return VectorUnit(64, 32)
    if features.get("avx"):
        return VectorUnit(32, 16)
    return VectorUnit(16, 16 if features.get("sse2") else 32)


@functools.cache
def _host_features() -> str:
    return str(llvm.get_host_cpu_features().flatten())


def _create_target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    cpu, features = llvm.get_host_cpu_name(), _host_features()
    return target.create_target_machine(cpu=cpu, features=features, opt=1, codemodel="jitdefault", jit=True)


@functools.cache
def describe_target() -> str:
    return f"{llvm.llvm_version_info} {llvm.get_process_triple()} {llvm.get_host_cpu_name()} {_host_features()}"


class ObjectFile(NamedTuple):
    code: bytes
    functions: Sequence[str]
    externals: Sequence[str]
    """The functions of C and of SciPy that the code calls."""


def compile_module(module: Module) -> ObjectFile:
    """Several threads can do this at once. LLVM's memory use stays level only if no IR passes run."""
    text = str(module)
    # A context keeps every type and constant that it has seen, so each module gets its own.
    with _borrow_machine() as machine, llvm.create_context() as context, llvm.parse_assembly(text, context) as parsed:
        parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
        code = _emit_object(machine, parsed)
    externals = [name for name in module.declarations if not (name.startswith("llvm.") or name in module.functions)]
    return ObjectFile(code, list(module.functions), externals)


@contextmanager
def _borrow_machine() -> Iterator[llvm.TargetMachine]:
    """Target machines are reused, because a new one for each module would let LLVM's memory use grow."""
    try:
        machine = _idle_machines.pop()
    except IndexError:
        machine = _create_target_machine()
    try:
        yield machine
    finally:
        _idle_machines.append(machine)


def _emit_object(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    """Do what `machine.emit_object` does, but without the lock that llvmlite takes around every call.

    LLVM needs no lock between threads that have their own contexts and target machines.
    """
    locked = ffi.lib.LLVMPY_TargetMachineEmitToMemory
    with ffi.OutputString() as error:
        if not (buffer := getattr(locked, "_cfn", locked)(machine, module, True, error)):
            raise RuntimeError(str(error))
    code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


class MachineCode:
    """An object file that is loaded into an execution engine of its own, which is freed along with this instance."""

    def __init__(self, file: ObjectFile) -> None:
        with _lock:
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine())
            for name in file.externals:  # LLVM finds the process's symbols only once an engine has been created.
                _link(name)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(file.code))
            self._engine.finalize_object()
            self.addresses: dict[str, int] = {name: self._engine.get_function_address(name) for name in file.functions}


def scipy_symbol(name: str, arity: int) -> str:
    """Return the symbol by which generated code calls a function of doubles in `scipy.special`."""
    return f"scipy.{name}.{arity}"


def _link(symbol: str) -> None:
    """Raise if there is no such function, since calling it would crash the process."""
    if llvm.address_of_symbol(symbol):
        return
    if not symbol.startswith("scipy."):
        raise NotImplementedError(f"a generated kernel calls {symbol!r}, but the C library has no such function")
    _, name, arity = symbol.split(".")
    llvm.add_symbol(symbol, _find_scipy_function(name, int(arity)))


def _find_scipy_function(name: str, arity: int) -> int:
    """Return the address of a function of doubles in `scipy.special`.

    Cython exports each variant of a function in a capsule that is named for its C signature. That signature ends with
    one more parameter, an int that these functions ignore.
    """
    signature = f"double ({'double, ' * arity}int __pyx_skip_dispatch)".encode()
    is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_IsValid", ctypes.pythonapi)
    )
    for variant, capsule in importlib.import_module(_SCIPY_SPECIAL).__pyx_capi__.items():
        if re.fullmatch(rf"(__pyx_fuse_\d+)?{name}", variant) and is_valid(capsule, signature):
            return int(get_cython_function_address(_SCIPY_SPECIAL, variant))
    raise NotImplementedError(f"{_SCIPY_SPECIAL} has no function {name!r} of {arity} doubles")
