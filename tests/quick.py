"""Reads quick.txt, the list of the tests that `python run.py test` runs."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

LIST = Path(__file__).with_name("quick.txt")
_RUNS = {"cpu": ("cpu",), "card": ("card",), "both": ("cpu", "card")}


class Entry(NamedTuple):
    line: int
    pattern: str  # a test's id, from the root of the repository

    @property
    def file(self) -> str:
        return self.pattern.partition("::")[0]

    def matches(self, test_id: str) -> bool:
        """A file stands for all its tests, and a function for all its parameters."""
        if not test_id.startswith(self.file):
            return False
        expression = ".*".join(map(re.escape, self.pattern.split("*")))
        return re.match(rf"{expression}($|::|\[)", test_id) is not None


def entries(text: str, run: str) -> list[Entry]:
    """Those for the run `cpu` or `card`."""
    found, file = [], None
    for number, line in enumerate(text.splitlines(), 1):
        words = line.partition(" #")[0].split(maxsplit=1)
        if not words or words[0].startswith("#"):
            continue
        if len(words) == 1 and words[0].endswith(".py"):
            file = words[0]
        elif len(words) == 2 and words[0] in _RUNS and file:
            test = words[1].strip()
            if run in _RUNS[words[0]]:
                found.append(Entry(number, file if test == "*" else f"{file}::{test}"))
        else:
            raise ValueError(
                f"{LIST.name}, line {number}: expected a test file, or under one "
                f"cpu, card or both and a test, not {line.strip()!r}"
            )
    return found


def stale(listed: Iterable[Entry], test_ids: list[str]) -> list[Entry]:
    """The entries that choose nothing, since a test was renamed or moved to the other run."""
    by_file: dict[str, list[str]] = {}
    for test_id in test_ids:
        by_file.setdefault(test_id.partition("::")[0], []).append(test_id)
    return [entry for entry in listed if not any(map(entry.matches, by_file.get(entry.file, ())))]
