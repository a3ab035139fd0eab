"""Markdown tables, printed a row at a time."""

from __future__ import annotations


def header(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    print("|" + "---|" * len(columns))


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def mebibytes(size: int) -> str:
    return f"{size / 2**20:.{1 if size > 2**20 else 2}f} MiB"
