"""The RAM's figures, from files laid out as each version of control groups has them."""

import sys

import pytest

from jupyter_gpu.ram import Ram, RamMeter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")

GIB = 2**30
V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"


def read(root, groups, files, *, swap=0, available=50):
    meminfo = {"MemTotal": 64, "MemAvailable": available, "SwapFree": swap}
    texts = {"proc/meminfo": "".join(f"{k}: {gib << 20} kB\n" for k, gib in meminfo.items())}
    for name, value in {**texts, "proc/self/cgroup": groups, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(value if isinstance(value, str) else str(value * GIB))
    return RamMeter(root).read()


def v2(folder, limit, current, **more):
    stat = f"anon 1\nactive_file {GIB}\ninactive_file {GIB}\n"
    files = {"max": limit, "current": current, "stat": stat, **more}
    return {f"{V2}/{folder}/memory.{k.replace('_', '.')}": v for k, v in files.items()}


def ram(used, total, room):
    return Ram(used * GIB, total * GIB, room * GIB)


def test_without_a_limit_it_is_the_machine_s_and_swap_adds_room(tmp_path):
    assert read(tmp_path, "0::/a\n", v2("a", "max", 9), swap=4) == ram(14, 64, 54)


def test_a_limit_further_up_applies_and_the_page_cache_is_free(tmp_path):
    assert read(tmp_path, "0::/a/b\n", v2("a", 12, 11) | v2("a/b", "max", 5)) == ram(9, 12, 3)


def test_a_container_that_sees_only_the_top_has_that_limit(tmp_path):
    assert read(tmp_path, "0::/docker/1f\n", v2(".", 8, 6)) == ram(4, 8, 4)


def test_a_machine_that_is_fuller_than_the_container_decides(tmp_path):
    assert read(tmp_path, "0::/\n", v2(".", 8, 3), available=1) == ram(7, 8, 1)


@pytest.mark.parametrize(("allowed", "room"), [("max", 18), (3, 4), (0, 2)])
def test_only_the_swap_that_the_group_may_use_counts(tmp_path, allowed, room):
    files = v2(".", 8, 8, swap_max=allowed, swap_current=1)
    assert read(tmp_path, "0::/\n", files, swap=16) == ram(6, 8, room)


def test_in_version_1_the_limit_on_swap_includes_the_ram(tmp_path):
    values = {
        "limit_in_bytes": 8,
        "usage_in_bytes": 7,
        "stat": f"total_inactive_file {GIB}\n",
        "memsw.limit_in_bytes": 12,
        "memsw.usage_in_bytes": 8,
    }
    files = {f"{V1}/job/memory.{name}": value for name, value in values.items()}
    assert read(tmp_path, "4:memory:/job\n0::/\n", files, swap=16) == ram(6, 8, 5)


def test_what_cannot_be_read_is_unknown(tmp_path):
    assert RamMeter(tmp_path).read() is None
