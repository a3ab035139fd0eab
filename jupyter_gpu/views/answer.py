"""The reply of a `%gpu` subcommand: a few lines around a table, as HTML and as plain text."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from jupyter_gpu.units import format_bytes
from jupyter_gpu.views.scene import GREY, MEMORY, PAUSE

_COLOURS = "#3b82c4", "#56b4e9", "#009e73", "#e69f00", "#999999"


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


@dataclass(frozen=True)
class Bar:
    """A whole and its parts, each with a name and a number of bytes."""

    parts: Sequence[tuple[str, int]]

    def text(self) -> str:
        return " · ".join(f"{name} {format_bytes(size)}" for name, size in self.parts if size)

    def html(self) -> str:
        total, bar, legend = sum(size for _, size in self.parts), "", ""
        for (name, size), colour in zip(self.parts, itertools.cycle(_COLOURS)):
            if size:
                paint = f"display:inline-block;background:{colour}"
                bar += (
                    f'<span style="{paint};height:16px;width:{size * 1000 // total / 10}%"></span>'
                )
                legend += (
                    '<span style="display:inline-block;margin-right:1.2em">'
                    f'<span style="{paint};width:.7em;height:.7em"></span> '
                    f"{_plain(name)} {format_bytes(size)}</span>"
                )
        return f'<div style="max-width:52em;margin:.3em 0"><div>{bar}</div>{legend}</div>'


@dataclass(frozen=True)
class Link:
    words: str
    path: str

    def text(self) -> str:
        return f"{self.words}: {self.path}"

    def html(self) -> str:
        style = f"color:{MEMORY};font-size:.9em"
        return f'<a href="{escape(self.path)}" target="_blank" style="{style}">{self.words}</a>'


@dataclass(frozen=True)
class Alert:
    words: str

    def text(self) -> str:
        return self.words

    def html(self) -> str:
        return f'<div style="color:{PAUSE}"><b>{_plain(self.words)}</b></div>'


@dataclass(frozen=True)
class Aside:
    words: str

    def text(self) -> str:
        return self.words

    def html(self) -> str:
        return f'<div style="color:{GREY};font-size:.9em">{_plain(self.words)}</div>'


@dataclass(frozen=True)
class Verbatim:
    """The user's own text, in which not even a backtick is markup."""

    words: str
    is_code: bool = False

    def text(self) -> str:
        return self.words

    def html(self) -> str:
        tag = "pre" if self.is_code else "div"
        style = "margin:.2em 0;white-space:pre-wrap;overflow-wrap:anywhere;background:none"
        return f'<{tag} style="{style}">{_plain(self.words)}</{tag}>'


@dataclass(frozen=True)
class Note:
    """A calm box, which begins with the name of who speaks."""

    speaker: str
    words: str
    below: Sequence[Part] = ()

    def text(self) -> str:
        return repr(Answer(f"{self.speaker}: {self.words}", *self.below))

    def html(self) -> str:
        style = (
            "margin:.3em 0;padding:.4em .8em;max-width:60em;border-left:3px solid #3b82c4;"
            "background:rgba(59,130,196,.08)"
        )
        lead = f"<b>{self.speaker}:</b> {marked_up(self.words)}"
        return f'<div style="{style}">{lead}{Answer(*self.below).html()}</div>'


Part = str | Table | Figure | Bar | Link | Alert | Aside | Verbatim | Note


def age(read_at: str) -> Aside:
    """For current figures, which must not pass for that in a saved notebook."""
    return Aside(f"As read on {read_at}")


def page_link(page: str | None) -> Link | None:
    return Link("All GPUs on a live page", page) if page else None


class Answer:
    """Its parts in order. Lines may mark `code` with backticks; nothing else is markup."""

    def __init__(self, *parts: Part | None) -> None:
        self._parts = [part for part in parts if part]

    def __repr__(self) -> str:
        shown = (part for part in self._parts if not isinstance(part, Figure))
        return "\n".join(part if isinstance(part, str) else part.text() for part in shown)

    def bundle(self) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    def html(self) -> str:
        return self._repr_html_() if self._parts else ""

    def _repr_html_(self) -> str:
        parts = (_line(part) if isinstance(part, str) else part.html() for part in self._parts)
        # The classes keep MathJax from reading the dollar signs in a name as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _line(text: str) -> str:
    return f'<div style="margin:.2em 0">{marked_up(text)}</div>'


def marked_up(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", _plain(text))


def _plain(text: str) -> str:
    return escape(text, quote=False)
