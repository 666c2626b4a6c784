"""Reads an uploaded file as tensors for a session's leaves."""

from collections.abc import Mapping

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, LimitError, format_bytes, unknown_name_error
from gradwire_engine.core.memory import MemoryReservation
from gradwire_server.files.archives import read_npz, read_safetensors
from gradwire_server.files.columns import InputColumns
from gradwire_server.files.opening import open_table
from gradwire_server.protocol.codecs import NPZ, SAFETENSORS, File
from gradwire_server.protocol.messages import NodeInfo
from gradwire_server.protocol.params import UploadParams

_CHECKPOINT_NOTE = (
    "the file is a checkpoint, and only its tensors were taken, so the session's optimizer keeps its own state; "
    "to roll back, use restore"
)


def read_upload(
    file: File, options: UploadParams, nodes: Mapping[str, NodeInfo], max_bytes: int
) -> tuple[dict[str, Array], list[str]]:
    """Return the tensors, and notes on what was skipped or assumed."""
    with MemoryReservation() as reservation:

        def reserve(size: int) -> None:
            if size > max_bytes:
                raise LimitError(
                    f"the file unpacks to {format_bytes(size)}, and the limit is {format_bytes(max_bytes)}"
                )
            reservation.add(size)

        if file.media_type in (NPZ, SAFETENSORS):
            arrays = read_npz(file.content, reserve) if file.media_type == NPZ else read_safetensors(file.content)
            has_optimizer = any(name.startswith("gradwire/optimizer") for name in arrays)
            return _select_arrays(arrays, options.name_list, nodes), [_CHECKPOINT_NOTE] * has_optimizer
        columns = InputColumns(nodes, options.name_list)
        table = open_table(file.content, file.charset, options, columns.headers)
        return columns.read(table), table.notes


def _select_arrays(
    arrays: dict[str, Array], names: list[str] | None, nodes: Mapping[str, NodeInfo]
) -> dict[str, Array]:
    if missing := set(names or ()) - arrays.keys():
        raise unknown_name_error("array", min(missing), arrays)
    names = names or [name for name in arrays if not _is_bookkeeping(name, nodes)]
    if not names:
        raise GraphError("the file holds no tensors")
    return {name: arrays[name] for name in names}


def _is_bookkeeping(name: str, nodes: Mapping[str, NodeInfo]) -> bool:
    """Whether this is an entry of a checkpoint or of PyTorch's `state_dict` that is not a value to assign."""
    if name in nodes:
        return nodes[name].op == "constant"
    return name.startswith("gradwire/") or name.endswith(".num_batches_tracked")
