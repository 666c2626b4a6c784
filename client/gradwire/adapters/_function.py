"""What all adapters share: one of a session's nodes, seen as a function of some of its inputs and parameters."""

from collections.abc import Sequence
from typing import TypeVar

from gradwire._options import Refs
from gradwire._requests import as_list
from gradwire._session import Session
from gradwire_engine.core.dtypes import FLOATS
from gradwire_engine.core.errors import GraphError, quote, unknown_name_error
from gradwire_engine.core.tensor import Tensor
from gradwire_server.protocol.serialization import Ref

T = TypeVar("T")


class NodeFunction:
    """The checked signature of such a function. Tensors that the session lacks are added to it."""

    def __init__(self, session: Session, of: Ref, inputs: Refs) -> None:
        refs = [of, *(as_list(inputs) or ())]
        session.add(*(ref for ref in refs if isinstance(ref, Tensor)))
        nodes = session.describe().nodes
        self.session = session
        self.output, *self.inputs = (ref if isinstance(ref, str) else session.name_of(ref) for ref in refs)
        for name in (self.output, *self.inputs):
            if name not in nodes:
                raise unknown_name_error("node", name, nodes)
        for name in self.inputs:
            if nodes[name].op not in ("input", "parameter") or self.inputs.count(name) > 1:
                raise GraphError(f"a function's arguments are inputs or parameters, each once, got {quote(name)}")
        self.output_info = nodes[self.output]
        self.float_inputs = [name for name in self.inputs if nodes[name].dtype in FLOATS]
        """The inputs that have gradients."""

    def bind(self, arguments: Sequence[T]) -> dict[str, T]:
        """Pair positional arguments with the names of the inputs."""
        if len(arguments) != len(self.inputs):
            names = ", ".join(self.inputs)
            raise TypeError(f"expected {len(self.inputs)} arguments, for {names}, got {len(arguments)}")
        return dict(zip(self.inputs, arguments, strict=True))
