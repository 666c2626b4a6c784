"""Cuts a formula into tokens."""

import re
from typing import NamedTuple

from gradwire_engine.core.errors import GraphError, quote

_NAME_CHARACTER = r"""[^\s!-\-/:-@\[-^`{-~×÷−·²³]"""  # anything but spaces, and punctuation other than _ and .
_TOKEN = re.compile(
    rf"""\s*(?:
        (?P<symbol>\.\.\.|\*\*|//|[<>=!]=|&&|\|\||[-+*/%^@&|~<>=!()\[\],:])
      | (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?!{_NAME_CHARACTER}))
      | (?P<name>{_NAME_CHARACTER}+)
      | (?P<text>'[^']*'|"[^"]*")
      | (?P<end>\Z)
      | (?P<stray>.)
    )""",
    re.VERBOSE | re.DOTALL,
)
_LOOKALIKES = {"×": "*", "·": "*", "÷": "/", "−": "-", "²": "^2", "³": "^3", "{": "(", "}": ")"}


class Token(NamedTuple):
    kind: str
    """A group's name in the pattern above."""
    text: str
    column: int


def tokenize(formula: str) -> list[Token]:
    """The tokens, the last of which is the end."""
    tokens: list[Token] = []
    for match in _TOKEN.finditer(formula):
        kind = match.lastgroup or ""
        tokens.append(token := Token(kind, match[kind], match.start(kind) + 1))
        if kind == "stray":
            hint = f"; write {_LOOKALIKES[token.text]}" if token.text in _LOOKALIKES else ""
            raise unreadable(formula, token, f"{quote(token.text)} has no meaning in a formula{hint}")
        if kind == "end":
            break
    return tokens


def unreadable(formula: str, token: Token, reason: str) -> GraphError:
    near = formula if len(formula) <= 70 else formula[max(0, token.column - 35) : token.column + 35]
    return GraphError(f"at column {token.column} of {quote(near)}: {reason}", code="bad_formula")
