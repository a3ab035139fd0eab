from __future__ import annotations

import os
import tempfile

import pytest

from jupyter_gpu.advice import choosing
from jupyter_gpu.advice.choosing import ChoiceError
from jupyter_gpu.monitor.snapshot import read_gpus
from tests.support.fake_nvml import GPU_IS_LOST


@pytest.fixture
def cards(local_nvml, monkeypatch, tmp_path):
    """Four cards, the freest of which drives a display."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(choosing, "_state", choosing._State())
    monkeypatch.setattr(choosing, "cuda_has_started", lambda: False)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    local_nvml.load("t4", copies=4)
    for index, used in enumerate([0, 9000, 2000, 5000]):
        local_nvml.set(index, used_mib=used, display_active=index == 0)
    return local_nvml


def use(*indices, count=1):
    return [option.gpu.index for option in choosing.use(read_gpus(), indices, count).chosen]


def test_auto_takes_the_freest_and_the_display_card_last(cards):
    assert use() == [2]
    assert use(count=4) == [2, 3, 1, 0]
    assert use(3, 0) == [3, 0]
    assert os.environ["CUDA_VISIBLE_DEVICES"] == f"{cards.gpus[3]['uuid']},{cards.gpus[0]['uuid']}"
    assert use() == [2]


def test_other_notebooks_claims_spread_the_choices(cards, monkeypatch):
    choices, notebooks = [], []
    for _ in range(5):
        notebooks.append(choosing._State())
        monkeypatch.setattr(choosing, "_state", notebooks[-1])
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        choices.append(choosing.use(read_gpus()))
    assert [choice.chosen[0].gpu.index for choice in choices] == [2, 3, 1, 0, 2]
    assert [bool(choice.also_claimed) for choice in choices] == [False] * 4 + [True]


@pytest.mark.parametrize("by_uuid", [False, True])
def test_it_stays_within_a_schedulers_set(cards, by_uuid):
    granted = ",".join(cards.gpus[i]["uuid"][:12] if by_uuid else str(i) for i in (1, 3))
    os.environ["CUDA_VISIBLE_DEVICES"] = granted
    assert use() == [3]
    assert use(1) == [1]
    with pytest.raises(ChoiceError, match=f"GPU 2 is not available.*{granted}.*any of 1, 3"):
        use(2)
    with pytest.raises(ChoiceError, match="use -n 2 or fewer"):
        use(count=3)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == cards.gpus[1]["uuid"]


def test_an_empty_or_ambiguous_set_is_left_alone(cards):
    cards.set(2, name="NVIDIA H100")
    for granted, message in [("", "no working GPU"), ("0", "ambiguous")]:
        os.environ["CUDA_VISIBLE_DEVICES"] = granted
        with pytest.raises(ChoiceError, match=message):
            use()
        assert os.environ["CUDA_VISIBLE_DEVICES"] == granted


def test_a_dead_card_is_never_chosen(cards):
    cards.fail(GPU_IS_LOST, gpu=2)
    assert use() == [3]
    with pytest.raises(ChoiceError, match="GPU 2 does not answer"):
        use(2)


def test_under_mig_it_takes_one_slice(cards):
    cards.load("a100-mig")
    os.environ["CUDA_VISIBLE_DEVICES"] = cards.slice_uuid(0, 2)
    assert use() == [0]
    assert os.environ["CUDA_VISIBLE_DEVICES"] == cards.slice_uuid(0, 2)


def test_it_chooses_even_where_nothing_can_be_locked(cards, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert use() == [2]


def test_a_claimed_card_with_room_beats_a_full_one(cards, monkeypatch):
    cards.load("t4", copies=2).set(0, used_mib=14700)
    notebooks = [choosing._State(), choosing._State()]
    for state in notebooks:
        monkeypatch.setattr(choosing, "_state", state)
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        choice = choosing.use(read_gpus())
        assert choice.chosen[0].gpu.index == 1
    assert choice.also_claimed
