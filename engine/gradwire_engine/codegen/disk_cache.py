"""Keeps compiled modules on disk, so that a restart need not compile them again.

A file is named for all that decides its code: the IR, the processor, LLVM's version and the release. It starts with a
checksum. The cache is only a help, so a file that is damaged, or that cannot be read or written, counts as missing.
"""

import hashlib
import os
import secrets
from collections.abc import Sequence
from contextlib import suppress

import orjson

from gradwire_engine.codegen.ir import Module
from gradwire_engine.codegen.machine import ObjectFile, describe_target
from gradwire_engine.core.jit import CACHE_ROOT
from gradwire_engine.version import VERSION

FOLDER = CACHE_ROOT / "generated"
MAX_BYTES = 64 << 20
_DIGEST_BYTES = 16
_BLOCK_BYTES = 4096  # the least that a file system spends on a file

_room = 0
"""How many bytes this process may write before it measures the folder again. Other processes write there too."""


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=_DIGEST_BYTES).digest()


def key_of(module: Module) -> str:
    return _digest(f"{VERSION} {describe_target()} {module}".encode()).hex()


def read(key: str) -> ObjectFile | None:
    try:
        content = (FOLDER / key).read_bytes()
    except OSError:
        return None
    if _digest(body := content[_DIGEST_BYTES:]) != content[:_DIGEST_BYTES]:
        return None
    header, _, code = body.partition(b"\n")
    keys, functions, externals = orjson.loads(header)
    with suppress(OSError):
        os.utime(FOLDER / key)  # The files that were used least recently are deleted first.
    return ObjectFile(code, functions, externals) if key in keys else None


def write(keys: Sequence[str], found: ObjectFile) -> None:
    """Store one object file under several keys, as hard links. Without those, the first key still serves."""
    global _room
    body = orjson.dumps([keys, found.functions, found.externals]) + b"\n" + found.code
    draft = FOLDER / f"{secrets.token_hex()}.draft"
    with suppress(OSError):
        FOLDER.mkdir(0o700, parents=True, exist_ok=True)
        _room -= len(body) + _BLOCK_BYTES
        if _room < 0:
            _room = _make_room() - len(body)
        draft.write_bytes(_digest(body) + body)
        draft.replace(first := FOLDER / keys[0])
        for key in keys[1:]:
            (FOLDER / key).unlink(missing_ok=True)
            os.link(first, FOLDER / key)
    with suppress(OSError):
        draft.unlink()  # It is left only if the writing failed.


def _make_room() -> int:
    """Delete the oldest files until an eighth of the limit is free, and return that much."""
    files = []
    for entry in os.scandir(FOLDER):
        with suppress(OSError):
            status = entry.stat()
            files.append((status.st_mtime, (status.st_size + _BLOCK_BYTES) / max(1, status.st_nlink), entry.path))
    room, total = MAX_BYTES // 8, 0.0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > MAX_BYTES - room:
            with suppress(OSError):
                os.unlink(path)
    return room
