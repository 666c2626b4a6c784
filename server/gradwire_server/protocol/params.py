"""The schema of every query string."""

from typing import Annotated, Literal

from pydantic import Field

from gradwire_engine.core.validation import StrictSchema
from gradwire_server.protocol.messages import SessionOptions, TableOptions


def split_list(text: str | None) -> list[str] | None:
    return None if text is None else [item for item in text.split(",") if item]


class UrlParams(StrictSchema):
    """The query parameters that every route takes."""

    field_word = "query_parameter"

    tensors: Literal["nested", "packed"] = "nested"
    """How a JSON reply writes tensors."""
    keep_alive: bool = True
    """If false, a read does not restart the session's `ttl`. That suits a program that only watches."""


class NewSessionParams(UrlParams, SessionOptions):
    """A session's options go in the query when the body is a checkpoint or an ONNX model."""

    trainable: str | None = None
    """An ONNX model's parameters to train, separated by commas, where `*` stands for any text. Default: all."""


class PageParams(UrlParams):
    limit: Annotated[int, Field(ge=1, le=1000)] = 100
    after: str = ""
    search: str | None = None
    """List only the sessions whose ids contain this text, in any case, and say where the page lies among them."""


class SkipParams(UrlParams):
    skip: Annotated[int, Field(ge=0)] = 0
    """Leave the graph's first `skip` nodes out of the reply, because the caller knows them already."""


class ExportParams(UrlParams):
    format: Literal["json", "dot", "text", "svg", "onnx"] = "json"
    around: str | None = None
    """For DOT and SVG, draw only this node and its nearest neighbours."""
    outputs: str | None = None
    """For ONNX, the nodes to compute, separated by commas. Default: those that no other node uses."""
    sizes: Annotated[str, Field(pattern=r"^(\w+:\d{1,9}(,|$))*$")] = ""
    """For ONNX, the named sizes to fix, such as `batch:1,time:64`."""


class OptimizerParams(UrlParams):
    optimizer: str | None = None
    """The name of one of the session's further optimizers. Default: its main one."""


class TensorParams(UrlParams):
    names: str | None = None
    """The tensors to read, separated by commas. Default: all parameters."""

    @property
    def name_list(self) -> list[str] | None:
        return split_list(self.names)


class RowParams(TensorParams):
    rows: Annotated[str, Field(pattern=r"^(-?\d{1,18}(,|$))*$")] | None = None
    """The only rows to read, separated by commas."""


class DrawParams(TensorParams):
    names: str | None = None
    """The nodes whose draws to read, separated by commas. Default: all."""


class UploadParams(TensorParams, TableOptions):
    names: str | None = None
    """The tensors to take from a file, separated by commas. Default: all that the file has."""


class WaitParams(UrlParams):
    wait: Annotated[float, Field(ge=0, le=86_400)] = 0
    """Hold the reply for up to this many seconds, until the job ends."""
