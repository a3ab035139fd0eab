"""The live view of `%%gpu` and `%gpu watch`, as the messages that a front end gets."""

import base64
import re
from importlib import metadata
from xml.etree import ElementTree

import pytest

from jupyter_gpu.bulletin import VARIABLE, Bulletin
from tests.support import fake_nvml
from tests.support.kernel import Run

pytestmark = pytest.mark.kernel

WIDGET = "application/vnd.jupyter.widget-view+json"
OLD_WIDGETS = metadata.version("ipywidgets").startswith("7.")
WAIT = "import os, time\nwhile not os.path.exists({0!r}): time.sleep(0.02)\nos.remove({0!r})"
HISTORY = "from jupyter_gpu import magics\nhistory = magics._loaded[get_ipython()].sampler.history"


@pytest.fixture
def gate(tmp_path):
    """A file that a cell waits for."""
    return tmp_path / "gate"


def texts(bundle):
    """The words in a picture."""
    svg = base64.b64decode(re.search(r"base64,([^\"]+)", bundle["text/html"])[1])
    return [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")]


def sent(words):
    return lambda run: run.messages and words in str(run.messages[-1]["content"])


@pytest.mark.parametrize("view", ["chart", "picture", "text"])
def test_a_view_follows_the_card_and_ends_with_a_summary(kernel, nvml, gate, view):
    nvml.set(utilization_percent=80)
    run = kernel.start(
        f"%%gpu --view {view}\nprint('in', flush=True)\n{WAIT.format(str(gate))}\n6 * 7"
    )
    kernel.read_until(run, lambda run: run.stdout)
    for used, words in ((9216, "9.0 / 15.0 GiB"), (3072, "3.0 / 15.0 GiB"), (2048, "2.0 / 15.0")):
        nvml.set(used_mib=used)
        kernel.read_until(run, sent(words))
    gate.touch()
    assert kernel.finish(run).result == "42"
    summary = r" s · peak memory 9.0 / 15.0 GiB · mean utilization 80% · energy 0.\d\d Wh"
    assert re.search(summary, run.text)
    assert bool(run.of("comm_open")) == (view == "chart")
    assert run.stdout == "in\n"
    if view != "text":
        (final,) = run.displays
        assert WIDGET not in final
        assert {"Tesla T4", "9.0 / 15.0 GiB"} <= set(texts(final))
    assert kernel.listen(1.2) == []


@pytest.fixture
def announce(tmp_path):
    """Plays the server extension: `announce(browsers)` gives the environment for a kernel."""

    def announce(browsers=1):
        Bulletin("/jupyter-gpu", {"connection.json": browsers}, {}).write(tmp_path / "news.json")
        return {VARIABLE: str(tmp_path / "news.json")}

    return announce


@pytest.mark.parametrize(
    ("served", "env", "takes_input", "chart"),
    [
        (True, {}, True, True),
        (True, {}, False, False),
        (False, {"JPY_SESSION_NAME": "a.ipynb"}, True, False),
        (True, {"COLAB_RELEASE_TAG": "1"}, True, False),
        (True, {"KAGGLE_KERNEL_RUN_TYPE": "Interactive"}, True, False),
    ],
)
def test_auto_picks_the_chart_only_under_the_server_extension(
    start_kernel, nvml, announce, served, env, takes_input, chart
):
    kernel = start_kernel(nvml.env | env | (announce() if served else {}))
    run = kernel.run("%%gpu\npass", allow_stdin=takes_input)
    assert (WIDGET in run.of("display_data")[0]["data"]) == (chart and not OLD_WIDGETS)


AGE = "from jupyter_gpu.monitor import clock\nclock.now = lambda: __import__('time').time() + 36000"


def test_after_a_gap_the_chart_gets_its_whole_state(start_kernel, nvml, announce, gate):
    kernel = start_kernel(nvml.env | announce(0))
    run = kernel.start(f"%%gpu --view chart\n{AGE}\n{WAIT.format(str(gate))}")
    kernel.read_until(run, sent("10 h"))
    kernel.listen(1)
    assert kernel.listen(2.5) == []
    announce(1)
    back = kernel.read_until(Run(run.id), sent("All GPUs on a live page"))
    keys = {key for content in back.of("comm_msg") for key in content["data"]["state"]}
    assert {"tick_labels", "text", "value"} <= keys
    gate.touch()
    kernel.finish(run)


def test_a_pause_shows_in_an_old_view_that_nobody_is_known_to_watch(kernel, nvml, gate):
    run = kernel.start(f"%%gpu --max-temp 80\n{AGE}\n{WAIT.format(str(gate))}")
    kernel.read_until(run, sent("10 h"))
    for degrees in (91, 84):
        nvml.set(temperature_c=degrees)
        kernel.read_until(run, sent(f"GPU 0 is at {degrees} °C, resuming at 75 °C"))
    nvml.set(temperature_c=70)
    kernel.read_until(run, lambda run: sent("70 °C")(run) and not sent("Paused")(run))
    gate.touch()
    assert "Paused once" in kernel.finish(run).text


def test_config_sets_the_default_and_an_option_overrides_it(kernel):
    kernel.run("%config JupyterGPU.view = 'text'")
    assert "peak memory" in kernel.run("%%gpu\npass").stderr
    assert kernel.run("%%gpu --view picture\npass").stderr == ""
    assert "is not an interval" in kernel.run("%config JupyterGPU.interval = 0", check=False).text


def test_the_chart_turns_on_colabs_widget_manager(kernel):
    kernel.run(
        """
        import sys, threading
        from types import SimpleNamespace as NS
        calls = []
        enable = lambda: calls.append(threading.current_thread().name)
        sys.modules["google"] = NS()
        sys.modules["google.colab"] = NS(output=NS(enable_custom_widget_manager=enable))
        """
    )
    kernel.run("%%gpu\npass")
    assert kernel.value("calls") == []
    assert kernel.run("%%gpu --view chart\npass").of("comm_open")
    assert kernel.value("calls") == ["MainThread"]


def test_fifty_runs_leak_no_widget(kernel):
    alive, counts = set(), []
    for _ in range(50):
        run = kernel.run("%%gpu --view chart\npass")
        alive |= {content["comm_id"] for content in run.of("comm_open")}
        alive -= {content["comm_id"] for content in run.of("comm_close")}
        counts.append(len(alive))
    assert counts[0] > 0
    assert set(counts) == {counts[0]}


def test_ooms_and_pauses_are_marked(kernel, gate):
    kernel.run(HISTORY)
    body = f"history.mark('pause', 'too hot')\n{WAIT.format(str(gate))}\nhistory.mark('resume')"
    run = kernel.start(f"%%gpu\n{body}\nraise RuntimeError('CUDA out of memory.')")
    kernel.read_until(run, sent("Paused: too hot"))
    gate.touch()
    assert not kernel.finish(run).ok
    assert "1 OOM · paused " in run.text
    assert {"OOM", "paused"} <= set(texts(run.displays[0]))


def test_faults_in_the_monitor_never_break_the_cell(kernel, nvml, gate):
    kernel.run("import sys; sys.modules['bqplot'] = None")
    run = kernel.start(f"%%gpu --view chart\nprint('begun')\n{WAIT.format(str(gate))}\n'fine'")
    kernel.read_until(run, lambda _: "begun" in run.stdout)
    nvml.fail(fake_nvml.GPU_IS_LOST, gpu=0)
    kernel.read_until(run, sent("not answering"))
    nvml.hang()
    gate.touch()
    assert kernel.finish(run).result == "'fine'"
    assert "showing a picture" in run.stderr
    assert "peak memory 1.0 / 15.0 GiB" in run.text
    assert kernel.run("%%gpu\n'still fine'").result == "'still fine'"


def test_a_driver_that_hangs_is_marked_and_ends_a_shown_pause(kernel, nvml, gate):
    nvml.set(temperature_c=91)
    run = kernel.start(f"%%gpu --max-temp 80\n{WAIT.format(str(gate))}")
    kernel.read_until(run, sent("Paused: GPU 0"))
    nvml.hang()
    kernel.read_until(run, sent("driver is not answering"))
    assert not sent("Paused")(run)
    assert "GPU 0 · not answering" in texts(run.displays[0])
    nvml.set(temperature_c=44)
    nvml.hang(False)
    kernel.read_until(run, lambda run: sent("44 °C")(run) and not sent("not answering")(run))
    gate.touch()
    assert "not answering" not in kernel.finish(run).text


def test_a_picture_has_the_host_s_ram_and_a_live_one_its_time(kernel):
    run = kernel.run("%%gpu\npass")
    live, final = run.of("display_data")[0]["data"], run.displays[0]
    for text in live.values():
        assert re.search(r"As read on \d+ \w+ \d\d:\d\d:\d\d", text)
    assert "As read" not in final["text/html"]
    assert "Host RAM" in texts(live) and "Peak host RAM" in texts(final)


def test_a_cell_magic_that_is_misplaced_or_has_one_percent_gets_help(kernel):
    run = kernel.run("#@title Train\n\n  # for long\n%%gpu\n1 / 0", check=False)
    assert "peak memory" in run.text and "----> 5 1 / 0" in run.traceback
    run = kernel.run("print('ran')\n%%fitbatch\npass", check=False)
    assert (
        run.text == "UsageError: %%fitbatch must come before the cell's code: move it to the top.\n"
    )
    for name in ("gpu", "fitbatch"):
        run = kernel.run(f"# train\n%{name}\n6 * 7")
        assert run.result == "42" and f"write `%%{name}`" in run.text
        assert "With one %" not in kernel.run(f"%{name}\n%pwd").text
    assert "write %%gpu" in kernel.run("%gpu --view text\npass", check=False).stderr


def test_only_this_kernels_cards_are_shown_and_their_names_stay_text(start_kernel, nvml):
    nvml.load("t4", copies=4).set(2, name="<i>&\x07T4")
    visible = ",".join(nvml.gpus[index]["uuid"] for index in (1, 2))
    run = start_kernel({**nvml.env, "CUDA_VISIBLE_DEVICES": visible}).run("%%gpu\npass")
    titles = [text for text in texts(run.displays[0]) if "T4" in text]
    assert titles == ["1 · Tesla T4", "2 · <i>&T4"]


def test_captured_output_holds_only_the_last_picture(kernel):
    assert not kernel.run("%%capture got\n%%gpu --view chart\npass").displays
    (bundle,) = kernel.value("[output.data for output in got.outputs]")
    assert "Peak memory" in texts(bundle)


# Colab's output.clear() sends the message itself.
COLAB_CLEAR = """
def clear_output(wait=False):
    import sys; sys.stdout.flush()
    publisher = get_ipython().display_pub
    content = {"wait": wait, "output_tags": []}
    publisher.session.send(publisher.pub_socket, "clear_output", content, publisher.parent_header)
"""


@pytest.mark.parametrize(
    "clear", ["from IPython.display import clear_output", COLAB_CLEAR], ids=["ipython", "colab"]
)
@pytest.mark.parametrize("view", ["chart", "picture"])
def test_the_view_and_the_user_s_last_output_outlive_clear_output(kernel, clear, view):
    kernel.run(clear)
    draw = "display(f'plot {n}'); print('epoch', n)"
    for body in (
        f"{draw}; clear_output(wait=True)",
        f"clear_output(wait=True); {draw}",
        f"clear_output(); {draw}",
    ):
        summary, *rest = kernel.run(f"%%gpu --view {view}\nfor n in range(3): {body}").screen
        assert "peak memory" in summary
        assert rest == ["'plot 2'", "epoch 2\n"]
    (summary,) = kernel.run(f"%%gpu --view {view}\nprint('noise'); clear_output()").screen
    assert "peak memory" in summary
    assert kernel.value("'send' in vars(get_ipython().kernel.session)") is False


@pytest.mark.parametrize("wait", [False, True])
def test_a_display_that_cannot_be_drawn_again_costs_the_cell_nothing(kernel, wait):
    kernel.run("from jupyter_gpu import magics\nfrom IPython.display import clear_output")
    broken = "magics._loaded[get_ipython()].keeper.keep('broken', lambda: 1 / 0)"
    summary, printed = kernel.run(f"%%gpu\n{broken}\nclear_output({wait}); print('kept')").screen
    assert "peak memory" in summary and printed == "kept\n"


def test_what_an_output_widget_clears_is_not_the_cell(kernel):
    kernel.run("import ipywidgets, IPython; out = ipywidgets.Output()")
    run = kernel.run("%%gpu\nwith out:\n    IPython.display.clear_output(wait=True); print(1)")
    assert len(run.of("display_data")) == 1


def test_short_cells_share_a_label(kernel):
    kernel.run("%gpu watch")
    first = kernel.run("pass").reply["execution_count"]
    kernel.run("pass")
    run = kernel.run("import time; time.sleep(2)")
    assert f"[{first}–{first + 2}]" in texts(run.displays[0])
    assert run.text.startswith(f"Up to cell [{first + 2}]: ")


def test_watch_follows_cells_and_is_silent_between_them(kernel, nvml, gate):
    (shown,) = kernel.run("%gpu watch --view chart").of("display_data")
    assert kernel.listen(1.2) == []
    nvml.set(used_mib=4096)
    for _ in range(2):
        run = kernel.start(WAIT.format(str(gate)))
        kernel.read_until(run, sent(WIDGET))
        gate.touch()
        last = kernel.finish(run).of("update_display_data")[-1]
        assert last["transient"] == shown["transient"]
        assert WIDGET not in last["data"]
        assert f"[{run.reply['execution_count']}]" in texts(last["data"])
    stop = kernel.run("%gpu watch --stop")
    (final,) = stop.of("display_data")
    assert sum("<img" in bundle["text/html"] for bundle in stop.displays) == 1
    assert "peak memory 4.0 / 15.0 GiB" in final["data"]["text/plain"]
    assert not kernel.run("pass").displays
    assert kernel.run("%gpu watch --stop").stdout == "Nothing is being watched.\n"


def test_fitbatch_has_one_view_and_only_where_there_is_a_gpu(kernel):
    for head in ("%%fitbatch", "%%gpu\n%%fitbatch", "%%fitbatch\n%%gpu"):
        run = kernel.run(f"{head}\n6 * 7")
        assert (run.result, len(run.displays), run.text.count("peak memory")) == ("42", 1, 1)
    run = kernel.run("%%fitbatch\n%%gpu --view text\npass")
    assert (run.displays, run.stderr.count("peak memory")) == ([], 1)
    kernel.run("import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''")
    assert kernel.run("%%fitbatch\npass").displays == []
