"""A session's node as a differentiable function in a PyTorch model, and a PyTorch model as a session."""

import inspect
import secrets
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Unpack

from gradwire._client import Client
from gradwire._dependencies import optional_imports
from gradwire._options import LoadOptions, Refs
from gradwire._session import Session
from gradwire.adapters._function import NodeFunction
from gradwire_engine.core.dtypes import Array
from gradwire_engine.graph.declarations import legal_name
from gradwire_server.protocol.problems import NotFoundError
from gradwire_server.protocol.serialization import Ref

with optional_imports("gradwire.adapters.torch", package="torch"):
    import torch

__all__ = ["function", "load"]


def load(
    client: Client,
    module: torch.nn.Module,
    *examples: torch.Tensor,
    outputs: Sequence[str] = ("output",),
    dynamic_shapes: Any = None,
    **options: Unpack[LoadOptions],
) -> Session:
    """Open a session on a module in evaluation mode, by way of `torch.onnx.export`.

    Args:
        client: The client whose server is to hold the session.
        module: Its parameters keep their names, and those that it has frozen stay so unless `trainable` is given.
        examples: A value for each argument of its `forward`, with at least two rows. The inputs get those names.
        outputs: The names for its results.
        dynamic_shapes: The sizes that stay free, as `torch.export` takes them. Default: each first axis, as "batch".
    """
    with optional_imports("gradwire.adapters.torch.load", package="onnxscript"):
        import onnxscript  # noqa: F401 - PyTorch's exporter needs it

    names = list(inspect.signature(module.forward).parameters)[: len(examples)]
    shapes = [{0: "batch"} if x.ndim else None for x in examples] if dynamic_shapes is None else dynamic_shapes
    modes = [(part, part.training) for part in module.modules()]
    try:
        # The optimizer would fold weights together, which loses their names.
        settings = {"input_names": names, "output_names": outputs, "dynamic_shapes": shapes, "optimize": False}
        program = torch.onnx.export(module.eval(), examples, **settings, dynamo=True, verbose=False)
    finally:
        for part, is_training in modes:
            part.training = is_training
    if options.get("trainable") is None:
        weights = module.named_parameters(remove_duplicate=False)
        exported = program.model.graph.initializers
        options["trainable"] = [legal_name(k) for k, x in weights if x.requires_grad and k in exported]
    with tempfile.TemporaryDirectory() as folder:
        program.save(path := Path(folder, "model.onnx"), external_data=False)
        session = client.load(path, **options)
    _restore_padding(session, module)
    return session


def _restore_padding(session: Session, module: torch.nn.Module) -> None:
    """ONNX has no `padding_idx`, without which that row of an embedding would train."""
    padded = {
        legal_name(f"{name}.weight".lstrip(".")): part.padding_idx
        for name, part in module.named_modules(remove_duplicate=False)
        if isinstance(part, torch.nn.Embedding) and part.padding_idx is not None
    }
    nodes = session.graph()["nodes"] if padded else []
    if lookups := [node for node in nodes if node["op"] == "take" and node["inputs"][0] in padded and not node["axis"]]:
        session.replace(
            [
                {
                    "name": x["name"],
                    "op": "embedding",
                    "inputs": x["inputs"][::-1],
                    "padding_idx": padded[x["inputs"][0]],
                }
                for x in lookups
            ]
        )


def function(session: Session, of: Ref, inputs: Refs, *, training: bool = False) -> Callable[..., torch.Tensor]:
    """Return a function that computes `of` from one PyTorch tensor for each of `inputs`.

    Autograd can differentiate it once, and the backward pass sees the same random draws as the forward pass. `training`
    turns on dropout and batch statistics in the session's graph.
    """
    remote = NodeFunction(session, of, inputs)
    return lambda *tensors: _AutogradFunction.apply(remote, training, *map(torch.as_tensor, tensors))


def _to_numpy(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type
        tensor = tensor.float()
    array: Array = tensor.numpy(force=True)
    return array


def _to_torch(array: Array, like: torch.Tensor) -> torch.Tensor:
    return torch.as_tensor(array, dtype=like.dtype, device=like.device)


class _AutogradFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, remote: NodeFunction, training: bool, *tensors: torch.Tensor) -> torch.Tensor:
        options: dict[str, Any] = {"training": training, "seed": secrets.randbits(62)}
        inputs = remote.bind([_to_numpy(tensor) for tensor in tensors])
        result = remote.session.forward(remote.output, inputs=inputs, keep=any(context.needs_input_grad), **options)
        context.remote = remote
        context.options = options
        context.tape = result.tape
        context.save_for_backward(*tensors)
        # A float result takes the type and the device of the first float argument.
        value = result[remote.output]
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        return _to_torch(value, floats[0]) if floats and value.dtype.kind == "f" else torch.as_tensor(value)

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("a gradwire function is differentiable once; put the derivative in its graph, with grad")
        remote = context.remote
        tensors = remote.bind(context.saved_tensors)
        needs_gradient = context.needs_input_grad[2:]  # the first two arguments are `remote` and `training`
        wrt = [name for name, needed in zip(tensors, needs_gradient, strict=True) if needed]
        request = {"of": remote.output, "wrt": wrt, "cotangent": _to_numpy(cotangent)}
        try:
            gradients = remote.session.backward(**request, tape=context.tape).gradients
        except NotFoundError:  # the tape has expired, but the same inputs and seed repeat the pass
            inputs = {name: _to_numpy(tensor) for name, tensor in tensors.items()}
            gradients = remote.session.backward(**request, inputs=inputs, **context.options).gradients
        results = [_to_torch(gradients[name], tensor) if name in wrt else None for name, tensor in tensors.items()]
        return None, None, *results
