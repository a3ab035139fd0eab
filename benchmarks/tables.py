"""Markdown tables, printed a row at a time."""

from __future__ import annotations


def header(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    print("|" + "---|" * len(columns))


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def verdict(value: float, limit: float | None, unit: str = "×") -> str:
    if limit is None:
        return "–"
    shown = f"{limit:.2f}×" if unit == "×" else f"{limit:g}{unit}"
    return f"≤ {shown}" if round(value, 2) <= limit else f"≤ {shown}, **missed**"


def mebibytes(size: int) -> str:
    return f"{size / 2**20:.{1 if size > 2**20 else 2}f} MiB"
