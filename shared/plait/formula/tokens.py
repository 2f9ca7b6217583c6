"""The words of formulas and expressions, and a cursor over them for their two parsers."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from plait.errors import InputError

MAX_LENGTH = 100_000
MAX_DEPTH = 40

_TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
      | (?P<name>[^\W\d][\w.]*)
      | (?P<quoted>`(?:[^`]|``)+`)
      | (?P<text>"[^"]*"|'[^']*')
      | (?P<symbol>%in%|\*\*|==|!=|<=|>=|&&|\|\||%%|[-+*/%^<>=!&|~:,.()\[\]])
      | (?P<stray>\S)""",
    re.VERBOSE,
)


class Token(NamedTuple):
    kind: str
    text: str
    start: int


def quote(name: str) -> str:
    """A column's name as an expression spells it, whatever characters it holds."""
    return "`" + name.replace("`", "``") + "`"


class Tokens:
    """A cursor over `source`. `what` names the source in errors, such as "formula"."""

    def __init__(self, source: str, what: str) -> None:
        if len(source) > MAX_LENGTH:
            raise InputError(f"the {what} is longer than {MAX_LENGTH:,} characters")
        self._source, self.what = source, what
        self._tokens = [Token(str(m.lastgroup), m[0], m.start()) for m in _TOKEN.finditer(source)]
        self._tokens.append(Token("end", "", len(source)))
        self._at = self._depth = 0

    def peek(self, ahead: int = 0) -> Token:
        return self._tokens[min(self._at + ahead, len(self._tokens) - 1)]

    def take(self) -> Token:
        token = self.peek()
        self._at += 1
        return token

    def accept(self, *texts: str) -> str | None:
        """Take the next token if it is one of `texts`."""
        return self.take().text if self.peek().text in texts else None

    def expect(self, text: str) -> None:
        """Take `text`, which is empty for the end of the source."""
        if self.accept(text) is None:
            raise self.unexpected(repr(text) if text else "the end")

    def since(self, token: Token) -> str:
        """The source from `token` up to the cursor."""
        return self._source[token.start : self.peek().start].strip()

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Bounds a parser's recursion."""
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self.error(f"it is nested more than {MAX_DEPTH} deep")
        yield
        self._depth -= 1

    def unexpected(self, wanted: str) -> InputError:
        token = self.peek()
        found = "the end" if token.kind == "end" else repr(token.text[:40])
        hint = ""
        if token.kind == "stray" and token.text in "`'\"":
            hint = ", a quote that is never closed"
        elif token.text == "=":
            hint = "; compare with =="
        elif token.kind in ("name", "stray") and self._at and self.peek(-1).kind != "symbol":
            hint = "; put a name that has spaces or signs in `backticks`"
        return self.error(f"expected {wanted} but found {found}{hint}")

    def error(self, message: str, token: Token | None = None) -> InputError:
        place = (token or self.peek()).start + 1
        return InputError(f"bad {self.what} at character {place}: {message}")
