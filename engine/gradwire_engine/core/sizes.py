"""Sizes that may be names, and the shape arithmetic that works before the names are bound.

A size is a whole number, a polynomial in names ("batch", "2*batch*time", "n + 1"), or UNKNOWN. A factor of a polynomial
may also be `max(p, 0)` or `p//k`, so that a size is exact for all values of the names: `x[1:]` has `max(n - 1, 0)`
elements and `x[:1]` has `n - max(n - 1, 0)`, which add up to `n`.

Checks here reject only what is wrong whatever values the names take. Each program checks again with whole numbers.
"""

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn, Self, SupportsIndex, TypeAlias, cast

from gradwire_engine.core.errors import GraphError, quote

Size: TypeAlias = int | str
Shape: TypeAlias = tuple[Size, ...]
Axes: TypeAlias = int | Sequence[int] | None
_Terms: TypeAlias = Mapping[tuple[str, ...], int]
"""A polynomial: the coefficient of each sorted tuple of factors. A factor is text, and its value is never negative."""

MAX_RANK = 32
_MAX_TEXT_LENGTH = 500  # A longer sum becomes UNKNOWN, since nested slices and products grow exponentially.
_MAX_PARENTHESES = 100
_TOKEN = re.compile(r"//|[^-+*/(),\s]+|\S")


class NamedSize(str):
    """A size that is not a whole number, as text in a normal form, so that equal polynomials are equal strings.

    Its operators are arithmetic on sizes, and those that have no size as their result raise an error. Joining with
    plain strings still works, for messages.
    """

    __array_ufunc__ = None  # This makes NumPy hand `np.int64(1) + size` to `__radd__`.
    terms: _Terms

    def __new__(cls, text: str, terms: _Terms | None = None) -> Self:
        size = super().__new__(cls, text)
        size.terms = terms or {(str(text),): 1}
        return size

    def __add__(self, other: object) -> Size:  # type: ignore[override]
        return str(self) + other if type(other) is str else self._known(total([self, self._as_size(other)]))

    def __radd__(self, other: object) -> Size:
        return other + str(self) if type(other) is str else self + other

    def __sub__(self, other: object) -> Size:
        return self._known(difference(self, self._as_size(other)))

    def __rsub__(self, other: object) -> Size:
        return self._known(difference(self._as_size(other), self))

    def __neg__(self) -> Size:
        return 0 - self

    def __mul__(self, other: object) -> Size:  # type: ignore[override]
        return product([self, self._as_size(other)])

    def __floordiv__(self, other: object) -> Size:
        return self._known(floor_quotient(self, self._as_size(other)))

    def _known(self, size: Size) -> Size:
        return self._reject() if size == UNKNOWN else size

    def _as_size(self, other: object) -> Size:
        if isinstance(other, SupportsIndex):
            return operator.index(other)
        return other if isinstance(other, str) else self._reject()

    def _reject(self, *_: object) -> NoReturn:
        raise GraphError(
            f"{self} is a size that each call binds, and only +, -, * and // of named sizes and whole numbers give "
            "another; use -1 for it in a shape, and size(x, axis=...) for it as a number",
            code="unknown_size",
        )

    __rmul__ = __mul__  # type: ignore[assignment]
    __truediv__ = __rtruediv__ = __rfloordiv__ = __mod__ = __pow__ = _reject
    __lt__ = __le__ = __gt__ = __ge__ = _reject


UNKNOWN = NamedSize("?")
"""A size that only a call can tell, and that has no name."""


def concrete_shape(shape: Sequence[Size]) -> tuple[int, ...]:
    """Tell the type checker that this is the shape of a tensor in a program, where every size is a whole number."""
    return cast("tuple[int, ...]", shape)


def evaluate_size(text: str, value_of: Callable[[str], Size] = NamedSize) -> Size:
    """Compute a size that is given as text, such as "2*(n + 1)", with `value_of(name)` in place of each name."""
    return value_of(text) if text.isidentifier() else _SizeParser(text, value_of).parse()


def total(sizes: Iterable[Size]) -> Size:
    result: Size = 0
    for size in sizes:
        if isinstance(result, int) and isinstance(size, int):
            result += size
            continue
        terms = Counter(_terms(result))
        terms.update(_terms(size))
        result = _from_terms(terms)
    return result


def difference(a: Size, b: Size) -> Size:
    return a - b if isinstance(a, int) and isinstance(b, int) else total([a, product([-1, b])])


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        if isinstance(result, int) and isinstance(size, int):
            result *= size
            continue
        terms: Counter[tuple[str, ...]] = Counter()
        for left, a in _terms(result).items():
            for right, b in _terms(size).items():
                terms[tuple(sorted(left + right))] += a * b
        result = _from_terms(terms)
    return result


def quotient(dividend: Iterable[Size], divisor: Iterable[Size]) -> Size:
    """Return the quotient of two products, or UNKNOWN if the division is not exact. This is long division."""
    rest, bottom = product(dividend), product(divisor)
    if bottom in (0, UNKNOWN):
        return UNKNOWN
    if isinstance(rest, int) and isinstance(bottom, int):
        return UNKNOWN if rest % bottom else rest // bottom
    result: Size = 0
    low, low_coefficient = min(_terms(bottom).items(), key=_term_order)
    while rest != 0:
        top, coefficient = min(_terms(rest).items(), key=_term_order)
        if UNKNOWN in (rest, result) or coefficient % low_coefficient or Counter(low) - Counter(top):
            return UNKNOWN
        term = _from_terms({tuple((Counter(top) - Counter(low)).elements()): coefficient // low_coefficient})
        result, rest = total([result, term]), difference(rest, product([term, bottom]))
    return result


def floor_quotient(size: Size, divisor: Size) -> Size:
    """Return `size // divisor`. It is UNKNOWN unless the divisor is a positive number, or divides exactly."""
    if isinstance(divisor, str) or divisor <= 0 or size == UNKNOWN:
        return quotient([size], [divisor])
    if isinstance(size, int):
        return size // divisor
    whole = _from_terms({factors: c // divisor for factors, c in _terms(size).items()})
    rest = _from_terms({factors: c % divisor for factors, c in _terms(size).items()})
    if isinstance(rest, int):
        return whole
    return total([whole, _from_terms({(f"({rest if rest.isidentifier() else f'({rest})'}//{divisor})",): 1})])


def ceiling_quotient(size: Size, divisor: int) -> Size:
    return floor_quotient(total([size, divisor - 1]), divisor)


def at_least_zero(size: Size) -> Size:
    """Return `max(size, 0)`."""
    terms = _terms(size)
    if all(coefficient >= 0 for coefficient in terms.values()):
        return size
    if all(coefficient <= 0 for coefficient in terms.values()):
        return 0
    offset = terms.get((), 0)
    match [term for term in terms.items() if term[0]]:
        case [((factor,), 1)] if factor.startswith("max("):  # max(max(p, 0) - k, 0) is max(p - k, 0).
            return at_least_zero(total([evaluate_size(factor.removeprefix("max(").removesuffix(", 0)")), offset]))
    return _from_terms({(f"max({size}, 0)",): 1})


def smaller(a: Size, b: Size) -> Size:
    return a if a == b else difference(a, at_least_zero(difference(a, b)))


def derive_size(function: Callable[..., int], *sizes: Size) -> Size:
    """Return `function(*sizes)` if the sizes are all whole numbers, and UNKNOWN otherwise."""
    return function(*sizes) if all(isinstance(size, int) for size in sizes) else UNKNOWN


def sizes_differ(a: Size, b: Size) -> bool:
    """Return whether two sizes are certainly unequal. A name may turn out to equal anything."""
    return isinstance(a, int) and isinstance(b, int) and a != b


def divides(divisor: int, size: Size) -> bool:
    """Return whether a size may be a multiple of `divisor`. A name may turn out to be one."""
    return isinstance(size, str) or size % divisor == 0


def shapes_differ(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return a != b and (len(a) != len(b) or any(map(sizes_differ, a, b)))


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape == result or not shape:
            continue
        rank = max(len(result), len(shape))
        pairs = list(zip(pad_shape(result, rank), pad_shape(shape, rank), strict=True))
        for a, b in pairs:
            if sizes_differ(a, b) and 1 not in (a, b):
                raise shape_error(
                    f"shapes {format_shape(result)} and {format_shape(shape)} do not broadcast: {a} against {b}"
                )
        result = tuple(_broadcast_size(a, b) for a, b in pairs)
    return result


def pad_shape(shape: Shape, rank: int) -> Shape:
    """Put axes of size 1 in front until the shape has this rank, as broadcasting does."""
    return (1,) * (rank - len(shape)) + shape


def replace_axis(shape: Shape, axis: int, *sizes: Size) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def normalize_axis(axis: int, rank: int) -> int:
    """Check an axis, which may be negative, and return it counted from the front."""
    if not -rank <= axis < rank:
        expected = f"expected {-rank} to {rank - 1}" if rank else "a scalar has no axes"
        raise shape_error(f"axis {axis} is out of range: {expected}")
    return axis % rank


def normalize_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """Check axes, and return them counted from the front, in the order given. None stands for all axes."""
    if axes is None:
        return tuple(range(rank))
    indices = tuple(normalize_axis(axis, rank) for axis in ([axes] if isinstance(axes, int) else axes))
    if len(set(indices)) < len(indices):
        raise shape_error(f"{axes} names an axis twice")
    return indices


def public_shape(shape: Shape) -> list[Size | None]:
    """Return the shape as a reply's `shape` has it, with None for a size that is neither a number nor a name."""
    return [size if isinstance(size, int) or size.isidentifier() else None for size in shape]


def format_shape(shape: Sequence[Size]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def shape_error(detail: str) -> GraphError:
    return GraphError(detail, code="shape_mismatch")


def _broadcast_size(a: Size, b: Size) -> Size:
    if a == b or b == 1:
        return a
    if a == 1 or isinstance(b, int):
        return b
    if isinstance(a, int) or _is_one_only_with(a, b):
        return a
    return b if _is_one_only_with(b, a) else UNKNOWN


def _is_one_only_with(size: str, other: str) -> bool:
    """Return whether `other` is 1 whenever `size` is, so that broadcasting never stretches `size` to match it."""
    offset = _terms(size).get((), 0)
    name = difference(size, offset)
    if not str(name).isidentifier():
        return False
    return offset > 1 or evaluate_size(other, lambda each: 1 - offset if each == name else NamedSize(each)) == 1


def _terms(size: Size) -> _Terms:
    if isinstance(size, int):
        return {(): size}
    return size.terms if isinstance(size, NamedSize) else _terms(evaluate_size(size))


def _term_order(term: tuple[tuple[str, ...], int]) -> tuple[int, tuple[str, ...]]:
    """Order terms by falling degree, and then by their factors."""
    return -len(term[0]), term[0]


def _from_terms(terms: _Terms) -> Size:
    """Write a polynomial in its normal form, with the added terms before the subtracted ones."""
    terms = {factors: coefficient for factors, coefficient in terms.items() if coefficient}
    if not any(terms):
        return terms.get((), 0)
    text = ""
    for factors, coefficient in sorted(terms.items(), key=lambda term: (term[1] < 0, _term_order(term))):
        if UNKNOWN in factors:
            return UNKNOWN
        term = "*".join(factors if factors and abs(coefficient) == 1 else [str(abs(coefficient)), *factors])
        if coefficient == 1 and len(factors) == 1 and term.startswith("("):
            term = term[1:-1]  # A quotient needs its parentheses only beside a factor or a minus sign.
        text += f" {'-' if coefficient < 0 else '+'} {term}"
    text = text[3:] if text.startswith(" + ") else f"-{text[3:]}"
    is_too_long = (len(terms) > 1 and len(text) > _MAX_TEXT_LENGTH) or text.count("(") > _MAX_PARENTHESES
    return UNKNOWN if is_too_long else NamedSize(text, terms)


class _SizeParser:
    """Computes a size from its text by recursive descent, with Python's precedence."""

    def __init__(self, text: str, value_of: Callable[[str], Size]) -> None:
        self._text, self._value_of = text, value_of
        self._tokens = ["", *reversed(_TOKEN.findall(text))]  # The next token is the last.

    def parse(self) -> Size:
        if self._text.count("(") > _MAX_PARENTHESES:
            raise self._error()
        return self._parse_sum("")

    def _parse_sum(self, closing: str) -> Size:
        size = self._parse_product()
        while (symbol := self._tokens.pop()) in ("+", "-"):
            right = self._parse_product()
            size = total([size, right]) if symbol == "+" else difference(size, right)
        if symbol != closing:
            raise self._error()
        return size

    def _parse_product(self) -> Size:
        size = self._parse_factor()
        while self._tokens[-1] in ("*", "//"):
            symbol, right = self._tokens.pop(), self._parse_factor()
            if symbol == "//" and isinstance(right, int) and right <= 0:
                raise shape_error(f"the size {quote(self._text)} divides by {right}")
            size = product([size, right]) if symbol == "*" else floor_quotient(size, right)
        return size

    def _parse_factor(self) -> Size:
        sign = 1
        while (token := self._tokens.pop()) == "-":
            sign = -sign
        if token == "(":
            size = self._parse_sum(")")
        elif token in ("min", "max") and self._tokens[-1] == "(":
            self._tokens.pop()
            a, b = self._parse_sum(","), self._parse_sum(")")
            size = smaller(a, b) if token == "min" else total([b, at_least_zero(difference(a, b))])
        elif token.isdecimal() and len(token) < 20:
            size = int(token)
        elif token.isidentifier() or token == UNKNOWN:
            size = self._value_of(token)
        else:
            raise self._error()
        return product([sign, size])

    def _error(self) -> GraphError:
        return GraphError(
            f"cannot read the size {quote(self._text)}: expected whole numbers and names of sizes, with +, -, *, //, "
            "min(a, b) and max(a, b)",
            code="unknown_size",
        )
