"""`%gpu`, and loading and unloading."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support import fake_nvml
from tests.support.fake_nvml import MACHINES, MIB
from tests.support.kernel import ROOT, isolated_env

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("name", sorted(path.stem for path in MACHINES.glob("*.json")))
def test_json_and_table_match_the_machine(nvml, start_kernel, name):
    kernel = start_kernel(nvml.load(name).env)
    found = json.loads(kernel.run("%gpu --json").stdout)
    (table,) = kernel.run("%gpu").displays
    for index, (gpu, real) in enumerate(zip(found, fake_nvml.machine(name)["gpus"], strict=True)):
        expected = {
            "index": index,
            "name": real["name"],
            "uuid": real["uuid"],
            **{f"memory_{k}": real["memory_mib"][k] * MIB for k in ("used", "total", "free")},
            "utilization": real["utilization_percent"],
            "temperature": real["temperature_c"],
            "power": real["power_w"],
            "power_limit": real["power_limit_w"],
        }
        assert {key: gpu[key] for key in expected} == expected
        sizes = [part["memory_mib"]["used"] * MIB for part in real["mig_slices"]]
        assert [part["memory_used"] for part in gpu["mig_slices"]] == sizes
        for text in table.values():
            assert real["name"] in text
            assert f"{real['temperature_c']} °C" in text


def test_the_table_says_which_cards_are_visible_or_dead_and_keeps_names_text(nvml, start_kernel):
    nvml.load("t4", copies=3).set(1, name="<b>T4</b>")
    nvml.fail(fake_nvml.GPU_IS_LOST, gpu=2)
    kernel = start_kernel({**nvml.env, "CUDA_VISIBLE_DEVICES": nvml.gpus[1]["uuid"]})
    (table,) = kernel.run("%gpu").displays
    rows = table["text/plain"].splitlines()
    assert "hidden" in rows[1]
    assert "cuda:0" in rows[2]
    assert rows[4] == "GPU 2 is not answering: GPU is lost"
    assert "&lt;b&gt;T4" in table["text/html"]
    assert "<b>" not in table["text/html"]
    assert "As read on" in table["text/html"]


def test_without_a_gpu_it_says_why_and_shows_the_host(nvml, start_kernel):
    nvml.fail(fake_nvml.VERSION_MISMATCH)
    kernel = start_kernel(nvml.env)
    reason, host = kernel.run("%gpu").text.splitlines()
    assert "awaits a reboot" in reason
    assert host.startswith("Host: CPU ")
    assert json.loads(kernel.run("%gpu --json").stdout) == []
    ending = kernel.run("%%gpu\npass").text
    assert "peak host RAM" in ending
    assert reason in ending


def test_a_cpu_only_torch_is_pointed_out(kernel):
    stand_in = "sys.modules['torch'] = NS(version=NS(cuda={!r}, hip=None))\n%gpu"
    kernel.run("import sys\nfrom types import SimpleNamespace as NS")
    assert "CPU-only" in kernel.run(stand_in.format(None)).text
    assert "CPU-only" not in kernel.run(stand_in.format("12.8")).text


def test_help_completion_and_mistakes(kernel):
    assert "watch" in kernel.complete("%gpu wa")
    assert "--stop" in kernel.complete("%gpu watch --s")
    assert "%gpu watch" in kernel.run("%gpu?").reply["payload"][0]["data"]["text/plain"]
    assert "--interval" in kernel.run("%%gpu?").reply["payload"][0]["data"]["text/plain"]
    for line in ("%gpu wach", "%gpu --jsno", "%%gpu --view movie\nprint('ran')"):
        run = kernel.run(line, check=False)
        assert (run.ok, run.stdout, run.stderr.count("\n")) == (False, "", 1)


def test_loading_is_light_and_unloading_leaves_nothing(nvml, start_kernel):
    kernel = start_kernel(nvml.env, load=False)
    kernel.run(
        """
        import sys, threading
        def state():
            shell = get_ipython()
            completers = shell.strdispatchers["complete_command"].strs
            return [
                [name for name in ("run_ast_nodes", "showtraceback") if name in vars(shell)],
                {event: len(calls) for event, calls in shell.events.callbacks.items()},
                len(shell.input_transformer_manager.line_transforms),
                [type(item).__name__ for item in shell.configurables if "GPU" in repr(item)],
                [n for names in shell.magics_manager.magics.values() for n in names if "gpu" in n],
                sorted(completers),
                [thread.name for thread in threading.enumerate() if "gpu" in thread.name],
                len(shell.display_pub._hooks),
            ]
        """
    )
    before = kernel.value("state()")
    nvml.record()
    kernel.run("%load_ext jupyter_gpu")
    assert nvml.calls() == []
    heavy = "{'torch', 'bqplot', 'pandas', 'numpy', 'ipywidgets', 'pynvml'}"
    assert kernel.value(f"sorted({heavy} & set(sys.modules))") == []
    runs = [kernel.run("%config JupyterGPU.view = 'chart'")]
    for cell in ("%gpu watch", "%%gpu\npass", "%reload_ext jupyter_gpu", "%gpu watch", "%%gpu\n1"):
        runs.append(kernel.run(cell))
    assert not kernel.value("'torch' in sys.modules")
    runs.append(kernel.run("%unload_ext jupyter_gpu"))
    assert kernel.value("state()") == before
    opened, closed = (
        sum(len(run.of(kind)) for run in runs) for kind in ("comm_open", "comm_close")
    )
    assert opened == closed > 0
    assert "not found" in kernel.run("%%gpu\npass", check=False).stderr


def test_a_terminal_gets_text_and_the_sample_config_loads_the_extension(nvml, tmp_path):
    profile = tmp_path / "ipython" / "profile_default"
    profile.mkdir(parents=True)
    shutil.copy(ROOT / "jupyter-config" / "samples" / "ipython_config.py", profile)
    cell = "%%gpu --interval 0.1\nimport time; time.sleep(1); print('done')"
    command = [sys.executable, "-m", "IPython", "--no-banner", "-c", cell]
    env = isolated_env(tmp_path, {**nvml.env, "PYTHONIOENCODING": "utf-8"})
    done = subprocess.run(command, env=env, capture_output=True, encoding="utf-8", check=True)
    assert done.stdout.endswith("done\n")
    assert "GPU 0: memory 1.0 / 15.0 GiB · utilization 0% · 40 °C · 27 W" in done.stderr
    assert "peak memory 1.0 / 15.0 GiB" in done.stderr
