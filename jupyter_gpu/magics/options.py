"""Option lines, with one-line errors."""

from __future__ import annotations

import argparse
import re
import reprlib
import shlex
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from IPython.core.error import UsageError

from jupyter_gpu.units import LARGEST_COUNT

T = TypeVar("T")

HELP = "help", "--help", "-h"

_QUOTED_OR_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?:^|\s)#.*""")
_UNIT = re.compile(r"[kmgt](i?b)?|b|%|°?c|s", re.IGNORECASE)


class Parser(argparse.ArgumentParser):
    """An `argparse` parser that raises `UsageError` and never exits."""

    def __init__(self, prog: str) -> None:
        # No abbreviations: a new option must not change what an old line means.
        super().__init__(prog=prog, add_help=False, allow_abbrev=False)

    def parse(self, line: str) -> argparse.Namespace:
        try:
            words = split(line)
        except ValueError as error:
            self.error(str(error).lower())
        options, unknown = self.parse_known_args(words)
        if unknown:
            self.error(f"{unknown[0]!r} is not an option. Usage: {self.synopsis()}")
        return options

    def synopsis(self) -> str:
        usage = re.sub(r"\x1b\[[\d;]*m", "", self.format_usage())  # Python 3.14 colours it
        return " ".join(usage.split()[1:])

    def flags(self) -> list[str]:
        return [flag for action in self._actions for flag in action.option_strings]

    def manual(self) -> str:
        """The options, a line each."""
        rows = [
            (" ".join([*action.option_strings, str(action.metavar or "")]).strip(), action.help)
            for action in self._actions
        ]
        return "\n".join(f"  {flag:22} {text or ''}".replace("%%", "%") for flag, text in rows)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.prog}: {message.removeprefix('argument ')}")


def split(line: str) -> list[str]:
    """Words as a shell would see them, except that `6 gb` and `1, 2` are one, and `\\` is plain."""
    lexer = shlex.shlex(_QUOTED_OR_COMMENT.sub(r"\1", line), posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
    words: list[str] = []
    for word in lexer:
        last = words[-1] if words else ""
        has_unit = last[-1:].isdigit() and _UNIT.fullmatch(word)
        in_list = last and (last.endswith(",") or word.startswith(",")) and word[:1] != "-"
        if has_unit or in_list:
            words[-1] += word
        else:
            words.append(word)
    return words


def checked(convert: Callable[[str], T]) -> Callable[[str], T]:
    """For `type=`: shows the converter's own `ValueError`, which argparse would replace."""

    def check(text: str) -> Any:
        try:
            return convert(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return check


@checked
def count(text: str) -> int:
    shown = reprlib.repr(text)
    if not text.isdecimal() or float(text) < 1:  # `int` refuses thousands of digits
        raise ValueError(f"{shown} is not a count: use a whole number from 1 up")
    if float(text) > LARGEST_COUNT:
        raise ValueError(f"{shown} is too large: use a whole number up to {LARGEST_COUNT:,}")
    return int(text)
