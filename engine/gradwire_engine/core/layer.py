"""The base class of layers. A layer is an op with parameters, which it declares once it has seen its input's shape."""

import dataclasses
import functools
import inspect
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Self, dataclass_transform, get_type_hints

from gradwire_engine.core.dtypes import DType
from gradwire_engine.core.errors import GraphError, unknown_name_error
from gradwire_engine.core.initializers import AnyInitializer, Initializer, Ones, Zeros
from gradwire_engine.core.leaves import LayerParameter
from gradwire_engine.core.operation import Attributes, Operation, RecordedCall, Result, make_attribute_schema
from gradwire_engine.core.scope import current_scope
from gradwire_engine.core.sizes import Size, concrete_shape, format_shape, shape_error
from gradwire_engine.core.tensor import Tensor

LAYERS: dict[str, type["Layer"]] = {}
"""Every layer by its name. Defining a subclass of `Layer` adds to it, as importing the package `nn` does."""

_COMMON_ATTRIBUTES = "init", "requires_grad"

# These arguments of PyTorch's layers do not exist here, and get a message that says why.
_TORCH_ONLY_ARGUMENTS = {
    "in_features",
    "in_channels",
    "input_size",
    "num_features",
    "num_channels",
    "normalized_shape",
    "embed_dim",
    "d_model",
    "batch_first",
}


class _LayerOperation(Operation):
    """A layer's signature. The inputs are those of the layer's `__call__`, and the attributes are its fields."""

    def __init__(self, layer: type["Layer"], body: Callable[..., Result]) -> None:
        super().__init__(layer.__name__, body, inspect.getdoc(layer) or "")
        self._layer = layer

    def read_attributes(self, attributes: Mapping[str, object]) -> Attributes:
        for name in _TORCH_ONLY_ARGUMENTS.intersection(attributes):
            reason = "sequences are always batch-first" if name == "batch_first" else "it is inferred from the input"
            raise GraphError(f"{self.name}: leave out {name}; {reason}", code="unknown_attribute")
        return super().read_attributes(attributes)

    @functools.cached_property
    def attributes(self) -> type[Attributes]:
        hints = get_type_hints(self._layer, include_extras=True)
        fields = {
            field.name: (hints[field.name], ... if field.default is dataclasses.MISSING else field.default)
            for field in sorted(dataclasses.fields(self._layer), key=lambda field: field.name in _COMMON_ATTRIBUTES)
            if field.name in _COMMON_ATTRIBUTES or field.name not in Layer.__dataclass_fields__
        }
        return make_attribute_schema(self.name, fields)


@dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field,))
class _DataclassBase:
    """Tells type checkers that every layer is a dataclass."""


@dataclasses.dataclass(eq=False)
class Layer(_DataclassBase):
    """An op with parameters, which all calls of one instance share.

    A subclass declares its attributes as dataclass fields, and computes its result in `__call__`.
    """

    operation: ClassVar[Operation]
    first_result_alias: ClassVar[str | None] = None
    """A second name for the first result, as `h` is for a recurrent cell's."""
    infers_input: ClassVar[bool] = True
    """Whether PyTorch's layer of this name has one more argument in front, for the input's size."""

    name: str | None = dataclasses.field(default=None, kw_only=True)
    init: AnyInitializer | dict[str, AnyInitializer] | None = dataclasses.field(default=None, kw_only=True)
    """One initializer for `weight` and all else that starts at random, if it can fill them; or one by each name."""
    requires_grad: bool = dataclasses.field(default=True, kw_only=True)
    parameters: dict[str, Tensor] = dataclasses.field(default_factory=dict, init=False, repr=False)
    declaration: object = dataclasses.field(default=None, init=False, repr=False)
    """The JSON node that built this layer, if one did."""

    def __init_subclass__(cls, abstract: bool = False) -> None:
        """Register the layer, and replace its `__call__` by a method that records a call of the original."""
        dataclasses.dataclass(eq=False)(cls)
        if abstract:
            return
        body = inspect.unwrap(cls.__call__)
        cls.operation = _LayerOperation(cls, body)
        LAYERS[cls.__name__] = cls

        @functools.wraps(body)
        def call(self: Layer, *inputs: object, **named_inputs: object) -> Result:
            return self._record(inputs, named_inputs)

        setattr(cls, "__call__", call)  # noqa: B010 - a plain assignment would not type-check

    def __new__(cls, *positional: object, **named: object) -> Self:
        if positional and cls.infers_input and _fits_torch_signature(cls.operation.attributes, positional, named):
            warnings.warn(_input_size_warning(cls.operation, positional, named), stacklevel=2)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        vars(self).update(self.operation.read_attributes(self.settings()))
        if names := current_scope().names:
            if self.name is None:
                names.counts[self.operation.name] += 1
                self.name = f"{self.operation.name.lower()}_{names.counts[self.operation.name]}"
            self.name = names.prefix + self.name
            self.parameters = names.members.setdefault(self.name, self.parameters)

    def settings(self) -> dict[str, object]:
        """Return the attributes that differ from their defaults."""
        fields = self.operation.attributes.model_fields
        return {name: getattr(self, name) for name, field in fields.items() if getattr(self, name) != field.default}

    def parameter(self, name: str, shape: Sequence[Size], init: Initializer, dtype: DType, **options: object) -> Tensor:
        """Return the layer's parameter of this name, and declare it if this is its first use.

        `options` may set other fields of `LayerParameter`.
        """
        scope = current_scope()
        if scope.phase == "expanding":
            return scope.expanded[self.parameters[name]]
        if name not in self.parameters:
            if any(isinstance(size, str) for size in shape):
                raise shape_error(
                    f"its {name} would have shape {format_shape(shape)}, but a parameter's sizes must be fixed"
                )
            fields = {"init": self._initializer(name, shape, init), "requires_grad": self.requires_grad, **options}
            leaf = LayerParameter.read({"shape": shape, "dtype": dtype, **fields})
            self.parameters[name] = leaf.tensor(None)
        if self.parameters[name].shape != tuple(shape):
            raise shape_error(
                f"it shares a {name} of shape {format_shape(self.parameters[name].shape)}, "
                f"but needs {format_shape(shape)}"
            )
        return self.parameters[name]

    def _initializer(self, name: str, shape: Sequence[Size], default: Initializer) -> Initializer:
        if isinstance(self.init, dict):
            return self.init.get(name, default)
        if self.init is None or (name != "weight" and isinstance(default, Zeros | Ones)):
            return default
        if len(shape) < 2 and name != "weight":
            try:
                self.init.check(concrete_shape(shape))
            except GraphError:  # It needs a matrix, and this is a bias.
                return default
        return self.init

    def update_statistic(self, name: str, update: Callable[[Tensor], Tensor]) -> Tensor:
        """Update a parameter that no optimizer moves, such as a running mean, and return its new value.

        The session keeps the new value only if the call is a training step.
        """
        scope = current_scope()
        leaf = self.parameters[name]
        scope.updates[leaf] = update(scope.updates.get(leaf, scope.expanded[leaf]))
        return scope.updates[leaf]

    def _record(self, inputs: Sequence[object], named_inputs: dict[str, object]) -> Result:
        arguments = self.operation.bind(inputs, named_inputs)
        if named_inputs:
            raise TypeError(f"{self.operation.name} has no input {next(iter(named_inputs))!r}")
        body = functools.partial(self.operation.body, self)
        result = RecordedCall(self.operation, body, arguments, self.settings(), self.parameters, self.name).record()
        if isinstance(self.init, dict) and (unknown := self.init.keys() - self.parameters.keys()):
            raise unknown_name_error("parameter", min(unknown), self.parameters)
        return result


def _fits_torch_signature(
    attributes: type[Attributes], positional: Sequence[object], named: Mapping[str, object]
) -> bool:
    """Return whether the arguments look like PyTorch's, which begin with the input's size.

    They do if there is one size more than the layer requires, or if an attribute is given by position and by name.
    """
    fields = attributes.model_fields
    required_count = sum(field.is_required() for field in fields.values())
    if required_count and len(positional) > 1 and not _is_size(positional[1]):
        return False
    extra = positional[required_count] if len(positional) > required_count else None
    has_duplicate = not named.keys().isdisjoint(list(fields)[: len(positional)])
    return _is_size(extra) or isinstance(extra, list | tuple) or has_duplicate


def _is_size(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0


def _input_size_warning(operation: Operation, positional: Sequence[object], named: Mapping[str, object]) -> str:
    def format_call(values: Sequence[object]) -> str:
        pairs = [*zip(operation.attributes.model_fields, values, strict=False), *named.items()]
        return f"{operation.name}({', '.join(f'{key}={value!r}' for key, value in pairs)})"

    return (
        f"this builds {format_call(positional)}, because a layer infers its input's size. For PyTorch's meaning of "
        f"these arguments, write {format_call(positional[1:])}; if you meant the first, name its arguments"
    )
