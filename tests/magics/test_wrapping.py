"""A cell under a magic behaves as a plain cell."""

import sys
import textwrap

import pytest

from tests.support.kernel import Kernel

pytestmark = pytest.mark.kernel

# Two magics that log what happens to them. The option "retry" swallows one ZeroDivisionError.
MAGICS = """
import gc, weakref, threading
from IPython.core.error import UsageError
from jupyter_gpu import magics
log = []
class Logged:
    def __init__(self, name, line):
        if line == "bad":
            raise UsageError("bad option")
        self.name, self.line, self.retries = name, line, int(line == "retry")
    def __enter__(self):
        if self.line == "no-entry":
            raise OSError("cannot enter")
        log.append(f"enter {self.name} {self.line}".strip())
    def __exit__(self, kind, error, traceback):
        log.append(f"exit {self.name} {kind.__name__ if kind else ''}".strip())
        if self.line == "no-exit":
            raise OSError("cannot exit")
        if kind is ZeroDivisionError and self.retries:
            self.retries -= 1
            return True
for name in "ab":
    magics._loaded[get_ipython()].cell_magics.add(
        name, lambda line, shared, name=name: Logged(name, line), "")
"""


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"), {})
    kernel.run("%load_ext jupyter_gpu")
    kernel.run(MAGICS)
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.run("log.clear()")
    return shared_kernel


@pytest.mark.parametrize(
    "body",
    [
        "x = 20\nx + 1",
        "x = 20\nx + 1;",
        "import asyncio\nawait asyncio.sleep(0, 'awaited')",
        "!echo shell\n%precision 3\nprint('after')\n%precision",
        "from __future__ import annotations\nfrom string import *\ndigits",
        "  y = 1\n  y",
        "# only a comment",
        "text = '''\n%%a\n'''\ntext",
        "z = 1\nreturn z",
        "raise SystemExit(3)",
        "%nonsense",
    ],
)
def test_a_cell_gives_what_a_plain_one_gives(kernel, body):
    plain = kernel.run(body, check=False)
    wrapped = kernel.run(f"%%a\n{body}", check=False)
    for part in ("ok", "stdout", "result"):
        assert getattr(wrapped, part) == getattr(plain, part)
    assert len(wrapped.of("error")) == len(plain.of("error"))
    assert wrapped.reply.get("ename") == plain.reply.get("ename")
    assert [entry.split()[0] for entry in kernel.value("log")] == ["enter", "exit"]


@pytest.mark.parametrize("magics", ["%%a\n%%b", "%%gpu --view picture\n%%a"])
def test_a_traceback_has_the_cells_own_lines_and_nothing_of_ours(kernel, magics):
    run = kernel.run(f"{magics}\ndef f():\n    return 1 / 0\nf()", check=False)
    assert run.reply["ename"] == "ZeroDivisionError"
    assert len(run.of("error")) == 1
    assert "----> 5 f()" in run.traceback
    assert "----> 4     return 1 / 0" in run.traceback
    assert "jupyter_gpu" not in run.traceback
    assert "contextlib" not in run.traceback
    assert "exit a ZeroDivisionError" in kernel.value("log")


def test_an_error_stops_run_all(kernel):
    failing = kernel.start("%%a\nimport time; time.sleep(0.5); 1 / 0", stop_on_error=True)
    queued = kernel.start("log.append('ran')")
    assert kernel.finish(failing).reply["status"] == "error"
    assert kernel.finish(queued).reply["status"] == "aborted"
    kernel.listen(0.3)


@pytest.mark.parametrize("wait", ["time.sleep(0.05)", "await asyncio.sleep(0.05)"])
def test_an_interrupt_reaches_the_cell_and_the_magic(kernel, wait):
    run = kernel.start(f"%%a\nimport asyncio, time\nprint('in', flush=True)\nwhile True: {wait}")
    kernel.read_until(run, lambda run: run.stdout)
    kernel.listen(0.2)
    kernel.interrupt()
    assert not kernel.finish(run).ok
    assert kernel.value("log")[-1] in ("exit a KeyboardInterrupt", "exit a CancelledError")


def test_magics_stack_from_the_top_and_expand_variables(kernel):
    kernel.run("line = 7")
    kernel.run("%%b {line}\n\n%%a $line\nlog.append('code')")
    assert kernel.value("log") == ["enter b 7", "enter a 7", "code", "exit a", "exit b"]


@pytest.mark.parametrize(
    "head",
    [
        "%%a bad\nCODE",
        "%%a\n%%b bad\nCODE",
        "get_ipython().run_cell_magic('a', '', '%%b bad\\nCODE')",
    ],
)
def test_a_bad_option_runs_nothing(kernel, head):
    run = kernel.run(head.replace("CODE", "log.append(1)"), check=False)
    assert not run.ok
    assert run.stderr == "UsageError: bad option\n"
    assert kernel.value("log") == []


@pytest.mark.parametrize("outer", ["", "%%time\n"])
def test_a_swallowed_error_runs_the_cell_again_with_its_memory_free(kernel, outer):
    kernel.run("class Big: pass\nrefs = []\ngc.disable()")
    body = """
    def step():
        big = Big()
        alive = [ref() is not None for ref in refs]
        refs.append(weakref.ref(big))
        return alive or 1 / 0
    step()
    """
    run = kernel.run(f"{outer}%%a\n%%b retry{textwrap.dedent(body)}")
    kernel.run("gc.enable()")
    assert run.result == "[False]"
    assert not run.of("error")
    retried = ["enter b retry", "exit b ZeroDivisionError", "enter b retry", "exit b"]
    assert kernel.value("log") == ["enter a", *retried, "exit a"]


def test_the_second_error_is_shown_once(kernel):
    run = kernel.run("%%a retry\n1 / 0", check=False)
    assert not run.ok
    assert len(run.of("error")) == 1


@pytest.mark.parametrize("fault", ["no-entry", "no-exit"])
def test_a_magic_that_fails_is_the_cells_error_and_the_outer_one_exits(kernel, fault):
    run = kernel.run(f"%%a\n%%b {fault}\npass", check=False)
    assert run.reply["ename"] == "OSError"
    assert "OSError: cannot" in run.traceback
    assert kernel.value("log")[-1] == "exit a OSError"


@pytest.mark.parametrize("head", ["%%time\n%%a", "%%a\n%%time"])
def test_time_goes_above_or_below(kernel, head):
    run = kernel.run(f"{head}\ntimed = 6\ntimed * 7")
    assert run.result == "42"
    assert "Wall time" in run.stdout
    assert kernel.value("(timed, log)") == (6, ["enter a", "exit a"])


@pytest.mark.parametrize("head", ["%%capture got\n%%a", "%%a\n%%capture got"])
def test_capture_goes_above_or_below(kernel, head):
    assert kernel.run(f"{head}\nprint('hidden')").stdout == ""
    assert kernel.value("(got.stdout, log)") == ("hidden\n", ["enter a", "exit a"])


def test_run_cell_magic_returns_the_value_and_raises_the_error(kernel):
    assert kernel.run("get_ipython().run_cell_magic('a', '', 'v = 2\\nv + 1')").result == "3"
    run = kernel.run("get_ipython().run_cell_magic('a', '', 'v = 2\\nv / 0')", check=False)
    assert run.reply["ename"] == "ZeroDivisionError"
    assert kernel.value("log") == ["enter a", "exit a", "enter a", "exit a ZeroDivisionError"]


def test_a_traceback_that_the_cell_shows_itself_is_not_held_back(kernel):
    run = kernel.run("%%a\nget_ipython().run_cell('1 / 0')\nprint('went on')", check=False)
    assert "ZeroDivisionError" in run.traceback
    assert run.stdout == "went on\n"
    assert kernel.value("log") == ["enter a", "exit a"]


def test_a_custom_exception_handler_replaces_the_traceback(kernel):
    kernel.run("get_ipython().set_custom_exc((KeyError,), lambda *a, **k: print('handled'))")
    run = kernel.run("%%a\n{}['missing']", check=False)
    kernel.run("get_ipython().set_custom_exc((), lambda *a, **k: None)")
    assert (run.ok, run.stdout, run.traceback) == (False, "handled\n", "")


def test_an_empty_cell_and_a_syntax_error_enter_nothing(kernel):
    assert "cell body is empty" in kernel.run("%%a\n", check=False).stderr
    assert "line 3" in kernel.run("%%a\nx = 1\nx +* 2", check=False).traceback
    assert kernel.value("log") == []


def test_a_traceback_has_the_magic_s_line_as_typed(kernel):
    text = kernel.run('%%a it\'s "x"\n%%b\n1 / 0', check=False).traceback
    assert '1 %%a it\'s "x"\n' in text and "2 %%b\n" in text and "('%%" not in text


def test_a_handler_may_show_the_traceback_as_colab_s_does(kernel):
    kernel.run(
        "def handle(shell, kind, error, tb, tb_offset=None):\n"
        "    shell.showtraceback(exc_tuple=(kind, kind(f'{error} NOTE: use pip'), tb))\n"
        "get_ipython().set_custom_exc((ImportError,), handle)"
    )
    try:
        run = kernel.run("%%a\nimport absent_module", check=False)
    finally:
        kernel.run("get_ipython().set_custom_exc((), None)")
    assert "NOTE: use pip" in run.traceback and "exc_tuple" not in run.traceback + run.text


def test_a_traceback_that_is_not_lines_of_text_reaches_the_shell_untouched(start_kernel):
    kernel = start_kernel(load=False)
    kernel.run(
        "shell, got = get_ipython(), []\n"
        "shell._showtraceback = lambda kind, error, parts: got.append(parts)\n"
        "%load_ext jupyter_gpu\n"
        "sent = [object(), None, [object(), 'line']]\n"
        "for parts in sent: shell._showtraceback(ImportError, ImportError(), parts)"
    )
    assert kernel.value("got == sent")


@pytest.mark.skipif(sys.version_info < (3, 11), reason="no exception groups")
def test_an_exception_group_is_shown(kernel):
    run = kernel.run("%%a\nraise ExceptionGroup('both', [OSError('one')])", check=False)
    assert "both" in run.traceback + run.stderr and "NoneType" not in run.traceback + run.stderr
