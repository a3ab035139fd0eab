"""Copies of a model's weights, which are no weights themselves, are made, saved and loaded."""

import copy
import gc
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import jupyter_gpu
from jupyter_gpu import fitting
from jupyter_gpu.fitting.utils import internals
from tests.fitting.harness import flat
from tests.support import cuda
from tests.support.cuda import MIB

pytestmark = [pytest.mark.gpu, pytest.mark.card_too]

ROOM = 64 * MIB
# The first fits once but not twice, and the second not at all.
either_size = pytest.mark.parametrize("layers", [10, 24])


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield
    gc.collect()
    fitting.keep_weights()


def model_and_its_values(layers):
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(layers)))
    return model, flat(model.parameters())


def through_a_file(state, **options):
    torch.save(state, file := io.BytesIO(), **options)
    file.seek(0)
    return torch.load(file)


COPYING = {
    "deepcopy": copy.deepcopy,
    "torch.load": through_a_file,
    "old_format": lambda state: through_a_file(state, _use_new_zipfile_serialization=False),
    "numpy": lambda state: {
        k: torch.from_numpy(x.numpy(force=True)).cuda() for k, x in state.items()
    },
    "pickle": lambda state: pickle.loads(pickle.dumps(state)),
}


@either_size
@pytest.mark.parametrize("way", COPYING)
def test_a_state_dict_is_copied_on_the_card(layers, way):
    model, expected = model_and_its_values(layers)
    with cuda.room(ROOM), jupyter_gpu.fitbatch() as fit:
        best = COPYING[way](model.cuda().state_dict())
        assert all(x.is_cuda for x in best.values())
        nn.init.zeros_(model[0].weight)
        model.load_state_dict(best)
        assert (flat(x.cpu() for x in model.parameters()) == expected).all()
    assert 0 < len(fit.report.ooms) <= 30


@either_size
@pytest.mark.parametrize(
    ("save", "load"),
    [(torch.save, torch.load), (safetensors.torch.save_file, safetensors.torch.load_file)],
    ids=["torch", "safetensors"],
)
def test_clones_of_all_weights_are_saved(layers, save, load, tmp_path):
    model, expected = model_and_its_values(2 * layers)
    with cuda.room(ROOM), jupyter_gpu.fitbatch():
        save({name: x.clone() for name, x in model.cuda().state_dict().items()}, tmp_path / "best")
    saved = load(tmp_path / "best")
    assert (flat(saved[name].cpu() for name in model.state_dict()) == expected).all()


def test_a_checkpoint_is_written_on_a_thread_while_training_goes_on():
    model, expected = model_and_its_values(6)
    has_begun, has_trained = threading.Event(), threading.Event()

    class SlowFile(io.BytesIO):
        def write(self, data):
            has_begun.set()
            has_trained.wait(60)
            return super().write(data)

    with cuda.room(ROOM), jupyter_gpu.fitbatch() as fit, ThreadPoolExecutor() as pool:
        snapshot = copy.deepcopy(model.cuda().state_dict())
        saved = pool.submit(torch.save, snapshot, file := SlowFile())
        has_begun.wait(60)
        try:
            model(torch.ones(4, 1024, device="cuda")).sum().backward()
        finally:
            has_trained.set()
        saved.result()
    file.seek(0)
    assert fit.report.ooms and (flat(torch.load(file, "cpu").values()) == expected).all()


def test_an_optimizer_that_is_saved_whole_is_loaded_to_the_card():
    model, _ = model_and_its_values(6)
    with cuda.room(ROOM), jupyter_gpu.fitbatch():
        optimizer = torch.optim.Adam(model.cuda().parameters())
        model(torch.ones(4, 1024, device="cuda")).sum().backward()
        optimizer.step()
        torch.save(optimizer, file := io.BytesIO())
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert {state["exp_avg"].device.type for state in loaded.state.values()} == {"cuda"}


class Tagged(torch.Tensor):
    pass


def test_a_tensor_that_is_saved_from_the_host_is_loaded_as_it_was(tmp_path):
    with cuda.room(ROOM), jupyter_gpu.fitbatch():
        nn.Linear(1, 1).cuda()
        storage = internals.storage_of(ones := torch.ones(2**21, device="cuda"))
        first = ones.as_subclass(Tagged).requires_grad_()
        first.label = "first"
        others = [torch.zeros(2**21, device="cuda") for _ in range(16)]
        size_on_the_card = storage.nbytes()
        torch.save([first, first.detach()[1:], *others], tmp_path / "all")
    loaded, view, *_ = torch.load(tmp_path / "all", weights_only=False)
    assert not size_on_the_card and loaded.sum() == 2**21
    assert type(loaded) is Tagged and loaded.is_cuda
    assert loaded.requires_grad and loaded.label == "first"
    assert view.data_ptr() == loaded.data_ptr() + 4


def test_a_shallow_copy_of_a_tensor_that_is_away_shares_its_memory():
    with cuda.room(ROOM), jupyter_gpu.fitbatch():
        nn.Linear(1, 1).cuda()
        first, *_others = (torch.ones(2**21, device="cuda").as_subclass(Tagged) for _ in range(16))
        shallow = copy.copy(first)
        first += 1
        assert shallow.is_cuda and shallow.sum() == 2**22


def test_a_mixture_of_experts_is_saved_in_the_format_that_it_came_in(tmp_path):
    """For that, transformers makes a copy of each expert before it writes the first."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_local_experts": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.MixtralConfig(vocab_size=2000, num_hidden_layers=16, **sizes, **heads)
    kind = transformers.MixtralForCausalLM
    kind(config).save_pretrained(tmp_path / "base")
    with cuda.room(ROOM), jupyter_gpu.fitbatch():
        kind.from_pretrained(tmp_path / "base").cuda().save_pretrained(tmp_path / "again")
    base, again = (kind.from_pretrained(tmp_path / name) for name in ("base", "again"))
    assert (flat(again.parameters()) == flat(base.parameters())).all()
