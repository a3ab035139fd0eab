"""The reply of a `%gpu` subcommand: a few lines around a table, as HTML and as plain text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    words: Sequence[int] = ()  # the columns that are not figures, and so align left

    def text(self) -> str:
        lines = [self.columns, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join(
                cell.ljust(width) if place in self.words else cell.rjust(width)
                for place, (cell, width) in enumerate(zip(line, widths, strict=True))
            ).rstrip()
            for line in lines
        )

    def html(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            sides = ("left" if place in self.words else "right" for place in range(len(cells)))
            parts = (
                f'<{tag} style="text-align:{side}">{_plain(cell)}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )
            return f"<tr>{''.join(parts)}</tr>"

        body = "".join(row("td", cells) for cells in self.rows)
        head = row("th", self.columns)
        return f'<table style="margin:.4em 0"><thead>{head}</thead><tbody>{body}</tbody></table>'


@dataclass(frozen=True)
class Figure:
    uri: str
    description: str

    def html(self) -> str:
        source, alt = escape(self.uri), escape(self.description)
        return f'<img src="{source}" alt="{alt}" style="max-width:100%;margin:.4em 0">'


class Answer:
    """Its parts in order. Lines may mark `code` with backticks; nothing else is markup."""

    def __init__(self, *parts: str | Table | Figure | None) -> None:
        self._parts = [part for part in parts if part]

    def __repr__(self) -> str:
        shown = (part for part in self._parts if not isinstance(part, Figure))
        return "\n".join(part if isinstance(part, str) else part.text() for part in shown)

    def _repr_html_(self) -> str:
        parts = (_line(part) if isinstance(part, str) else part.html() for part in self._parts)
        # The classes keep MathJax from reading the dollar signs in a name as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _line(text: str) -> str:
    marked = re.sub(r"`([^`]+)`", r"<code>\1</code>", _plain(text))
    return f'<div style="margin:.2em 0">{marked}</div>'


def _plain(text: str) -> str:
    return escape(text, quote=False)
