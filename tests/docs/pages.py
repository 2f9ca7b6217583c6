"""The manual's pages, and the fenced blocks on them."""

import re
from dataclasses import dataclass, replace

from tests.support.command import ROOT

PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md")),
]

_FENCE = re.compile(r"^( *)(```+|~~~+)(.*)\n((?s:.*?))^\1\2$", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    """An example. `shown` is the output that the page prints right below it."""

    page: str
    heading: str
    language: str
    text: str
    shown: str | None = None

    def __str__(self):
        return f"{self.page}, under {self.heading!r}:\n{self.text}"

    @property
    def file(self):
        """The name under which its first line says to save it."""
        named = re.match(r"# ([\w-]+\.(?:py|yaml))\n", self.text)
        return named[1] if named else None

    @property
    def kind(self):
        """What a reader does with it, or None if that cannot be told."""
        if self.language == "sh":
            return "commands"
        if self.file:
            return "file"
        if self.language == "python":
            return "program"
        if self.language == "yaml" and re.search(r"^algorithm:", self.text, re.MULTILINE):
            return "job"
        return None


def text_of(page):
    return (ROOT / page).read_text()


def without_blocks(text):
    return _FENCE.sub("", text)


def headings_in(text):
    return re.findall(r"^#+ (.*)", without_blocks(text), re.MULTILINE)


def blocks_of(page, text=None):
    text = text_of(page) if text is None else text
    blocks, end = [], 0
    for fence in _FENCE.finditer(text):
        language, body = fence[3], fence[4]
        adjoins = blocks and not text[end : fence.start()].strip()
        can_print = adjoins and blocks[-1].kind not in (None, "file") and blocks[-1].shown is None
        if can_print and language in ("", "text"):
            blocks[-1] = replace(blocks[-1], shown=body)
        else:
            blocks.append(Block(page, headings_in(text[: fence.start()])[-1], language, body))
        end = fence.end()
    return blocks


def is_as_shown(printed, shown):
    """`...` stands for any part of a line or, on a line of its own, for any lines."""
    lines = [
        "(?s:.*)" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + "\n"
        for line in shown.splitlines()
    ]
    return re.fullmatch("".join(lines), printed.removesuffix("\n") + "\n") is not None
