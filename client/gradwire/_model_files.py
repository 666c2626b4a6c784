"""Reads and writes the files that hold a whole model: checkpoints and ONNX models."""

import errno
import os
from pathlib import Path

from gradwire._dependencies import optional_imports
from gradwire_engine.core.errors import GraphError
from gradwire_server.protocol.codecs import ONNX, SAFETENSORS, Bytes, File

_EXTERNAL_DATA = b"\n\x08location\x12"  # how a model's tensor names the file that has its data


def read_model_file(path: str | os.PathLike[str]) -> File:
    """A file is an ONNX model if its name ends in `.onnx`. Weights that it keeps in files beside it are packed in."""
    content = Path(path).read_bytes()
    if Path(path).suffix.lower() != ".onnx":
        return File(content, SAFETENSORS)
    if _EXTERNAL_DATA in content:
        with optional_imports("a model with its weights in other files", package="onnx"):
            import onnx

        try:
            content = onnx.load(path).SerializeToString()
        except (onnx.checker.ValidationError, ValueError) as error:
            raise GraphError(f"the model's weights cannot be packed in: {error}", code="bad_model") from None
    return File(content, ONNX)


def check_not_folder(path: str | os.PathLike[str]) -> None:
    if Path(path).is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))


def write_atomically(path: str | os.PathLike[str], content: Bytes) -> None:
    partial = Path(path).with_name(f"{Path(path).name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
