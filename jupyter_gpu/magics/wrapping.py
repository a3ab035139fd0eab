"""Cell magics that leave the cell a plain cell.

An ordinary cell magic gets its body as a string and must run it itself, which loses top-level
await, line numbers or the error status. Here a magic is a context manager instead. An input
transformer turns the magic's line into a harmless marker, IPython compiles the cell as usual, and
a wrapper around `run_ast_nodes` enters the managers that the markers name.
"""

from __future__ import annotations

import ast
import re
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from IPython.core import inputtransformer2, magic
from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

from jupyter_gpu.magics import tracebacks
from jupyter_gpu.patching import Patch

Manager = AbstractContextManager[Any, Any]

# From the option line to a manager. All the magics stacked on one cell get the same dictionary,
# and are all made before any is entered. If `__exit__` returns True for an exception, the code
# runs again, so the manager and those below it must bear being entered again.
CellMagic = Callable[[str, dict[str, Any]], Manager]

_MAGIC_LINE = re.compile(r"%%(\w+)(?:\s+(.*))?")
_NO_FRAME = 1 << 30  # a stack depth at which `var_expand` sees only the user's namespace


@dataclass(frozen=True)
class Cell:
    text: str  # as it was typed
    code: Sequence[ast.stmt]  # without its magics

    def fingerprint(self) -> str:
        """The same after a change to a comment or to a magic's options."""
        return "\n".join(map(ast.dump, self.code))


@dataclass
class _Attempt:
    """One run of a cell's code, whose traceback waits until the managers have had their say."""

    result: ExecutionResult
    held_traceback: dict[str, Any] | None = None


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


class CellMagics:
    """Registers cell magics with a shell. Closing `cleanup` takes everything out again."""

    def __init__(self, shell: InteractiveShell, cleanup: ExitStack) -> None:
        self._shell = shell
        self._cleanup = cleanup
        self._magics: dict[str, CellMagic] = {}
        self.cell = Cell("", ())  # the one whose magics are being made
        # Given the names of a cell's own magics, gives one more manager to put inside theirs.
        self.implicit: Callable[[list[str], dict[str, Any]], Manager | None] | None = None
        self._run_nodes: Callable[..., Awaitable[Any]] = shell.run_ast_nodes
        self._show_traceback: Callable[..., None] = shell.showtraceback
        self._send_traceback: Callable[..., None] = shell._showtraceback
        # Where someone has wrapped ours in turn, it stays, and passes everything through.
        for name, new in (
            ("run_ast_nodes", self._run_ast_nodes),
            ("showtraceback", self._showtraceback),
            ("_showtraceback", self._send_as_typed),
        ):
            patch = Patch(shell, name, new)
            cleanup.callback(patch.take_back)
            patch.apply()
        transforms = shell.input_transformer_manager.line_transforms
        transforms.insert(0, self._mark)
        cleanup.callback(transforms.remove, self._mark)
        cleanup.callback(setattr, self, "implicit", None)

    def add(self, name: str, make: CellMagic, manual: str) -> None:
        def nested(line: str, cell: str) -> object:
            return self._run_nested(name, line, cell)

        nested.__doc__ = manual
        magic.no_var_expand(nested)
        if hasattr(magic, "output_can_be_silenced"):  # not in IPython 7
            magic.output_can_be_silenced(nested)
        self._magics[name] = make
        self._shell.register_magic_function(nested, "cell", name)
        self._cleanup.callback(self._shell.magics_manager.magics["cell"].pop, name, None)

    def _split(self, lines: list[str]) -> tuple[list[tuple[str, str]], list[str], list[str]]:
        """Our magics at the top of a cell, what stands for each line there, and the rest."""
        calls, head = [], []
        for line in lines:
            match = _MAGIC_LINE.fullmatch(line.rstrip())
            if match and match[1] in self._magics:
                calls.append((match[1], match[2] or ""))
                head.append(tracebacks.marker(*calls[-1]) + "\n")
            elif not line.strip():
                head.append("\n")
            elif not calls and line.lstrip().startswith("#"):  # such as Colab's #@title
                head.append(line)
            else:
                break
        if not calls:
            return [], [], lines
        return calls, head, lines[len(head) :]

    def _mark(self, lines: list[str]) -> list[str]:
        calls, head, body = self._split(lines)
        # An empty cell gets IPython's own message. A magic such as %%time runs the transformed
        # code itself, where markers would go unnoticed: it gets the ordinary magic.
        if not calls or not body or inside_a_cell():
            return lines
        rest: list[str] = inputtransformer2.cell_magic(inputtransformer2.leading_indent(body))
        return head + rest

    def _marked(self, nodes: Sequence[ast.stmt]) -> Iterator[tuple[str, str]]:
        for node in nodes:
            match node:
                case ast.Expr(ast.Tuple([ast.Constant(str(name)), ast.Constant(str(line))])) if (
                    name.startswith("%%") and name[2:] in self._magics
                ):
                    yield name[2:], line
                case _:
                    return

    def _misplaced(self, nodes: Sequence[ast.stmt]) -> str | None:
        """One of ours below some code, which IPython has read as a line magic named `%name`."""
        for node in nodes:
            match node:
                case ast.Expr(
                    ast.Call(ast.Attribute(attr="run_line_magic"), [ast.Constant(str(name)), *_])
                ) if name.startswith("%") and name[1:] in self._magics:
                    return name[1:]
        return None

    def _make(self, cell: Cell, calls: list[tuple[str, str]]) -> list[Manager]:
        if name := self._misplaced(cell.code):
            raise UsageError(f"%%{name} must come before the cell's code: move it to the top.")
        self.cell = cell
        shared: dict[str, Any] = {}
        managers = [self._magics[name](expand(self._shell, line), shared) for name, line in calls]
        if self.implicit and not inside_a_cell():
            managers += filter(None, [self.implicit([name for name, _ in calls], shared)])
        return managers

    def _run_ast_nodes(self, nodes: list[ast.stmt], *args: Any, **kwargs: Any) -> Awaitable[Any]:
        calls = list(self._marked(nodes))
        if not (calls or self.implicit or self._misplaced(nodes)):
            return self._run_nodes(nodes, *args, **kwargs)
        return self._run_marked(calls, nodes[len(calls) :], *args, **kwargs)

    async def _run_marked(
        self, calls: list[tuple[str, str]], nodes: list[ast.stmt], *args: Any, **kwargs: Any
    ) -> bool:
        result = kwargs["result"] = kwargs.get("result") or ExecutionResult(None)
        attempt = _Attempt(result)

        async def run_code() -> BaseException | None:
            attempt.held_traceback = None
            token = _attempt.set(attempt)
            try:
                await self._run_nodes(list(nodes), *args, **kwargs)
            finally:
                _attempt.reset(token)
            try:
                return result.error_in_exec
            finally:
                result.error_in_exec = None  # a failed attempt's tensors must be free to go

        try:
            try:
                managers = self._make(Cell(getattr(result.info, "raw_cell", ""), nodes), calls)
            except Exception as bad_option:
                result.error_in_exec = bad_option
                self._show(bad_option)
                return True
            error = result.error_in_exec = await _run_under(managers, run_code)
            if error is not None and attempt.held_traceback is not None:
                self._show(error, **attempt.held_traceback)
            elif error is not None and not _was_handled(error):
                self._show(error)
            return not result.success
        finally:
            error = None

    def _show(self, error: BaseException, **options: Any) -> None:
        """From an `except` block, since IPython prints some errors from `sys.exc_info()`."""
        tracebacks.hide_our_frames(error)
        info = _exc_info(error)
        try:
            raise error
        except BaseException:
            error.__traceback__ = info[2]
            self._show_traceback(**{"exc_tuple": info, **options})

    def _showtraceback(self, *args: Any, **kwargs: Any) -> None:
        attempt, error = _attempt.get(), sys.exc_info()[1]
        if attempt and error is not None and error is attempt.result.error_in_exec and not args:
            attempt.held_traceback = kwargs
            return
        if error is not None:
            tracebacks.hide_our_frames(error)
        self._show_traceback(*args, **kwargs)

    def _send_as_typed(self, kind: Any, error: Any, parts: Any) -> None:
        # Only a list of lines is ours to reword. For an ImportError, Colab passes its own object.
        if isinstance(parts, list):
            parts = [tracebacks.as_typed(p) if isinstance(p, str) else p for p in parts]
        self._send_traceback(kind, error, parts)

    def _run_nested(self, name: str, line: str, cell: str) -> object:
        """The magic below another one, or called through `run_cell_magic`."""
        shell: Any = self._shell
        calls, head, body = self._split(cell.splitlines(keepends=True))
        source = "\n" * (len(head) + 1) + shell.transform_cell("".join(body))
        filename = shell.compile.cache(source, shell.execution_count)
        statements = shell.transform_ast(shell.compile.ast_parse(source, filename)).body
        managers = self._make(Cell(cell, list(statements)), [(name, line), *calls])
        last = statements.pop() if statements and isinstance(statements[-1], ast.Expr) else None
        codes = [shell.compile(ast.Module(statements, []), filename, "exec")]
        if last:
            codes.append(shell.compile(ast.Expression(last.value), filename, "eval"))
        value = None

        async def run_code() -> BaseException | None:
            nonlocal value
            try:
                for code in codes:
                    value = eval(code, shell.user_global_ns, shell.user_ns)
            except BaseException as error:
                return error
            return None

        errors = []
        try:
            _run_under(managers, run_code).send(None)  # nothing in it waits
        except StopIteration as done:
            errors = [done.value] if done.value is not None else []
        if errors:
            raise errors.pop()
        return value


def expand(shell: InteractiveShell, line: str) -> str:
    """Fills in `{name}` and `$name` from the user's namespace, as IPython does for any magic."""
    return str(shell.var_expand(line, _NO_FRAME))


async def _run_under(
    managers: Sequence[Manager], run_code: Callable[[], Awaitable[BaseException | None]]
) -> BaseException | None:
    """Nested `with` statements that return the error, so that its traceback gains no frames."""
    if not managers:
        return await run_code()
    error = None
    try:
        while True:
            managers[0].__enter__()
            error = await _run_under(managers[1:], run_code)
            if not managers[0].__exit__(*_exc_info(error)) or error is None:
                return error
            error = None
    except BaseException as failure:
        if error is not None and _has_traceback_of(failure, error):
            failure.__traceback__ = error.__traceback__
        return failure
    finally:
        error = None


def _has_traceback_of(failure: BaseException, error: BaseException) -> bool:
    """Whether a manager raised `failure` in the place of the cell's `error`."""
    entry = failure.__traceback__
    while entry is not None and entry is not error.__traceback__:
        entry = entry.tb_next
    return entry is not None


def _exc_info(error: BaseException | None) -> tuple[Any, Any, Any]:
    return (None, None, None) if error is None else (type(error), error, error.__traceback__)


def _was_handled(error: BaseException) -> bool:
    """Whether IPython caught it and chose another handler, such as one from `set_custom_exc`."""
    top = error.__traceback__
    return top is not None and top.tb_frame.f_code is InteractiveShell.run_code.__code__


def inside_a_cell() -> bool:
    running = InteractiveShell.run_code.__code__
    return any(frame.f_code is running for frame, _ in traceback.walk_stack(sys._getframe()))
