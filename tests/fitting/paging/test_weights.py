"""Models that are larger than the card, under the real allocator. These also run on a GPU."""

import copy
import functools
import gc
import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, load_model, save_model
from torch import nn

import jupyter_gpu
from jupyter_gpu import fitting
from jupyter_gpu.fitting.paging.ahead import Ahead
from tests.fitting import harness
from tests.fitting.harness import apart, flat
from tests.support import card, cuda
from tests.support.cuda import MIB

pytestmark = [pytest.mark.gpu, pytest.mark.card_too]

simulated_only = pytest.mark.skipif(not card.inherited(), reason="needs a limit to the byte")

ROOM = 120 * MIB  # for a model of 191 MiB
Llama = transformers.LlamaForCausalLM


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
    config = transformers.LlamaConfig(vocab_size=2000, num_hidden_layers=12, **sizes)
    Llama(config).save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture(autouse=True)
def nothing_stays(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    torch.nn.Linear(8, 8).cuda()(torch.ones(8, 8).cuda()).sum().backward()  # cuBLAS's workspaces
    before = patches_now()
    yield
    after_the_cell()
    assert before == patches_now()
    assert not [*tmp_path.glob("cache/jupyter_gpu/*")]


def patches_now():
    """Libraries patch other methods of `Module` as they load."""
    return harness.torch_state() | {"Module": (nn.Module.__call__, nn.Module.to, nn.Module._apply)}


def after_the_cell():
    gc.collect()
    fitting.keep_weights()


def prompt():
    return torch.randint(3, 2000, (2, 8), generator=torch.Generator().manual_seed(0)).cuda()


def logits_of(model):
    with torch.no_grad():
        return model(prompt()).logits.float().cpu()


def is_whole(model):
    return all(torch._C.TensorBase.untyped_storage(x).nbytes() for x in model.parameters())


@contextmanager
def host_of(size):
    """On a GPU the host is as it is."""
    if simulated := card.inherited():
        with simulated.small_host(size) as host:
            yield
        assert host.peak < size + 32 * MIB
    else:
        yield


def built_on_the_card(saved):
    torch.manual_seed(0)
    with torch.device("cuda"):
        return Llama(transformers.LlamaConfig.from_pretrained(saved))


LOADING = {
    "to": lambda saved: Llama.from_pretrained(saved).to("cuda"),
    "cuda": lambda saved: Llama.from_pretrained(saved).cuda(),
    "device_map": lambda saved: Llama.from_pretrained(saved, device_map="cuda"),
    "built": built_on_the_card,
}


@pytest.mark.parametrize("way", LOADING)
def test_a_model_is_loaded_and_generates_also_in_a_later_plain_cell(saved, way, capsys):
    def tokens_of(model):
        return model.generate(prompt(), max_new_tokens=3, do_sample=False).tolist()

    plain = LOADING[way](saved)
    tokens, logits = tokens_of(plain), logits_of(plain)
    del plain
    with cuda.room(ROOM), host_of(48 * MIB):
        with jupyter_gpu.fitbatch() as fit:
            model = LOADING[way](saved)
            assert tokens_of(model) == tokens
        assert fit.report.exact and fit.report.streamed_bytes and not is_whole(model)
        assert all(weight.is_cuda for weight in model.parameters())
        assert logits_of(model).equal(logits)
    said = capsys.readouterr().err
    assert re.search(r"each token of LlamaForCausalLM fetches [\d.]+ MiB of them from", said)
    assert ("the model's files" in said) == (way != "built")
    after_the_cell()
    assert is_whole(model) and not torch._C._len_torch_dispatch_stack()
    assert logits_of(model).equal(logits)


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False))


def trained(model, rows=2, steps=3, kind=torch.optim.SGD):
    """How far each weight has moved."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    before = [float(weight.detach().double().sum()) for weight in weights]
    optimizer = kind(weights, 1e-3)
    batches = torch.randint(3, 2000, (steps, rows, 16), generator=torch.Generator().manual_seed(0))
    for x in batches.cuda():
        optimizer.zero_grad()
        model(x, labels=x, use_cache=False).loss.backward()
        optimizer.step()
    return [float(w.detach().double().sum()) - x for w, x in zip(weights, before, strict=True)]


@pytest.mark.parametrize(("rows", "is_split"), [(2, False), (32, True)])
def test_lora_trains_on_a_model_that_only_its_file_can_hold(saved, rows, is_split):
    expected = trained(with_lora(LOADING["to"](saved)), rows)
    with cuda.room(ROOM), jupyter_gpu.fitbatch() as fit, host_of((64 if is_split else 24) * MIB):
        got = trained(with_lora(LOADING["to"](saved)), rows)
    assert apart(got, expected) < 1e-3 and fit.report.streamed_bytes
    assert is_split == any(size.method == "split" for size in fit.report.sizes), fit.report


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_all_weights_train_where_the_host_can_hold_the_rest(saved, kind):
    before = Path(saved, "model.safetensors").read_bytes()
    expected = trained(LOADING["to"](saved), steps=2, kind=kind)
    with cuda.room(ROOM), jupyter_gpu.fitbatch():
        got = trained(LOADING["to"](saved), steps=2, kind=kind)
    assert apart(got, expected) < 1e-2
    assert Path(saved, "model.safetensors").read_bytes() == before


@pytest.mark.long
def test_a_model_in_four_bits_is_loaded_and_trains(tmp_path):
    pytest.importorskip("bitsandbytes")

    def load():
        sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8}
        config = transformers.LlamaConfig(vocab_size=2000, num_hidden_layers=48, **sizes)
        if not (tmp_path / "model").exists():
            Llama(config).half().save_pretrained(tmp_path / "model")
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True)
        return Llama.from_pretrained(
            tmp_path / "model", quantization_config=four_bits, device_map=0
        )

    def run(model):
        return trained(with_lora(model), steps=2)

    with torch.compiler.set_stance("force_eager"):
        expected = run(model := load())
        size = sum(weight.nbytes for weight in model.parameters())
        del model
        with cuda.room(0.8 * size), jupyter_gpu.fitbatch() as fit:
            got = run(load())
    assert apart(got, expected) < 1e-3 and fit.report.streamed_bytes


def test_an_idle_model_leaves_before_anything_else_and_comes_back(saved, capsys):
    first = LOADING["to"](saved)
    logits = logits_of(first)
    plain, job = (harness.Job(rows=64, length=1024, device="cuda") for _ in range(2))
    with cuda.room(0.3 * cuda.peak_of(plain.run)):
        with jupyter_gpu.fitbatch() as fit:
            job.run()
        assert is_whole(first) and not torch._C._len_torch_dispatch_stack()
    assert fit.report.ooms and not (fit.report.sizes or fit.report.paged_bytes), fit.report
    assert job.distance(plain) < 1e-9 and logits_of(first).equal(logits)
    assert "that were not in use made room" in capsys.readouterr().err


@contextmanager
def too_large(folder):
    with cuda.room(ROOM):
        with jupyter_gpu.fitbatch():
            model = LOADING["to"](folder)
            logits_of(model)
        yield model


def sums(tensors):
    return {name: float(tensor.double().sum()) for name, tensor in tensors.items()}


@pytest.mark.parametrize("shard", ["5GB", "40MB"])
def test_it_is_saved_over_its_own_folder_and_still_works(saved, tmp_path, shard):
    folder = shutil.copytree(saved, tmp_path / "model")
    logits = logits_of(LOADING["to"](saved))
    with too_large(folder) as model:
        model.save_pretrained(folder, max_shard_size=shard)
        assert logits_of(model).equal(logits)
    files = sorted(folder.glob("model-*.safetensors")) or [folder / "model.safetensors"]
    written = {name: x for file in files for name, x in load_file(file).items()}
    assert sums(written) == sums(load_file(saved / "model.safetensors"))


def test_torch_saves_it_as_a_model_on_the_card(saved, tmp_path):
    with too_large(saved) as model:
        torch.save(model.state_dict(), tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt")
    assert all(tensor.is_cuda for tensor in state.values())
    assert sums(state) == pytest.approx(sums(load_file(saved / "model.safetensors")))


def scaled(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.data.mul_(1.01)
    return model


def reloaded(model):
    model.load_state_dict({name: 0.9 * x.cpu() for name, x in model.state_dict().items()})
    return model


CHANGES = {
    "scaled": scaled,
    "reloaded": reloaded,
    "copied": copy.deepcopy,
    "half": lambda model: model.half(),
    "there_and_back": lambda model: model.cpu().cuda(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_plain_cell_changes_it(saved, change):
    before = Path(saved, "model.safetensors").read_bytes()
    logits = logits_of(CHANGES[change](LOADING["to"](saved)))
    with too_large(saved) as model:
        changed = CHANGES[change](model)
        after_the_cell()
        assert all(logits_of(changed).equal(logits) for _ in range(2))
    assert Path(saved, "model.safetensors").read_bytes() == before


def test_a_change_on_the_host_is_not_taken_for_the_files_bytes(saved):
    logits = logits_of(scaled(Llama.from_pretrained(saved)).cuda())
    with cuda.room(ROOM), jupyter_gpu.fitbatch():
        assert logits_of(scaled(Llama.from_pretrained(saved)).cuda()).equal(logits)


def test_its_file_may_be_deleted_but_a_write_to_that_is_an_error(saved, tmp_path):
    logits = logits_of(LOADING["to"](saved))
    folder = shutil.copytree(saved, tmp_path / "model")
    with too_large(folder) as model, open(folder / "model.safetensors", "r+b") as file:
        shutil.rmtree(folder)
        assert logits_of(model).equal(logits)
        os.truncate(file.fileno(), 100)
        with pytest.raises(RuntimeError, match=r"has been written to.*Load the model again"):
            logits_of(model)


def test_what_no_place_can_hold_is_refused_before_anything_moves(saved):
    model = Llama.from_pretrained(saved)
    with pytest.raises(torch.OutOfMemoryError), cuda.room(ROOM), harness.full_host():  # noqa: SIM117
        with harness.full_disk(), jupyter_gpu.fitbatch() as fit:
            model.to("cuda", torch.float64)
    assert "would take 382 MiB" in fit.report.refusal and "Nothing was moved" in fit.report.refusal
    assert {(x.device.type, x.dtype) for x in model.parameters()} == {("cpu", torch.float32)}


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"dtype": torch.float64}, "382 MiB"),
        ({"dtype": torch.float16, "load_in_8bit": True}, r"5\d(\.\d)? MiB"),
    ],
    ids=["cast", "quantized"],
)
def test_a_device_map_is_refused_before_anything_is_loaded(saved, options, size):
    options = dict(options)
    if options.pop("load_in_8bit", False):
        pytest.importorskip("bitsandbytes")
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_8bit=True)
    with pytest.raises(torch.OutOfMemoryError), cuda.room(30 * MIB), harness.full_host():  # noqa: SIM117
        with harness.full_disk(), jupyter_gpu.fitbatch() as fit:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            Llama.from_pretrained(saved, device_map="cuda", **options)
    assert re.search(f"LlamaForCausalLM would take {size}.*Nothing was moved", fit.report.refusal)
    assert torch.cuda.max_memory_allocated() == before


def test_a_device_map_needs_no_other_place_for_what_its_files_hold(saved, monkeypatch):
    # Its warm-up asks for one block of the model's size, which would need a place for a moment.
    monkeypatch.setattr("transformers.modeling_utils.caching_allocator_warmup", lambda *_: None)
    expected = logits_of(LOADING["to"](saved))
    with cuda.room(ROOM), harness.full_host(), harness.full_disk(), jupyter_gpu.fitbatch():
        assert logits_of(LOADING["device_map"](saved)).equal(expected)


def test_a_model_that_can_go_back_to_its_files_does_not_keep_the_next_out(saved):
    expected = logits_of(Llama.from_pretrained(saved, device_map="cuda", dtype=torch.float16))
    with cuda.room(220 * MIB), jupyter_gpu.fitbatch():
        first = LOADING["to"](saved)  # 191 MiB, and the second has half of that
        with harness.full_host(), harness.full_disk():
            second = Llama.from_pretrained(saved, device_map="cuda", dtype=torch.float16)
        assert logits_of(second).equal(expected) and not is_whole(first)


def test_a_loader_that_is_a_class_method_gets_the_models_own_class(monkeypatch):
    """So it is in transformers 4, which finds the weights' names by that class."""
    loader = classmethod(lambda cls, *_: cls)
    monkeypatch.setattr(transformers.PreTrainedModel, "_load_pretrained_model", loader)
    with jupyter_gpu.fitbatch():
        assert vars(transformers.PreTrainedModel)["_load_pretrained_model"] is not loader
        assert Llama._load_pretrained_model(None) is Llama
    assert vars(transformers.PreTrainedModel)["_load_pretrained_model"] is loader


def test_a_move_that_fails_half_way_is_taken_back():
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(48)))
    expected = flat(model.parameters())
    with pytest.raises(torch.OutOfMemoryError), cuda.room(ROOM), harness.full_host():  # noqa: SIM117
        with harness.full_disk(), jupyter_gpu.fitbatch() as fit:
            model.cuda()
    assert "weights of Sequential (192 MiB)" in fit.report.refusal
    assert (
        all(x.is_cpu for x in model.parameters()) and (flat(model.parameters()) == expected).all()
    )


def test_a_model_that_the_same_cell_is_done_with_makes_room_in_the_end(saved):
    first = LOADING["to"](saved)
    job = harness.Job(rows=64, length=512, device="cuda")
    with cuda.room(0.3 * cuda.peak_of(job.step)), jupyter_gpu.fitbatch() as fit:
        logits_of(first)
        sizes = job.run(12) and fit.report.sizes
        job.run(2)
        assert not is_whole(first)
    assert sizes and fit.report.sizes == sizes


def copies_in_a_step(simulated, step):
    before = simulated.counters()
    step()
    return {key: value - before[key] for key, value in simulated.counters().items()}


@simulated_only
def test_a_settled_call_copies_little_more_than_is_lacking_and_nearly_all_of_it_ahead(saved):
    whole = LOADING["to"](saved)
    shortfall = sum(weight.nbytes for weight in whole.parameters()) - ROOM
    logits_of(whole)
    plain = copies_in_a_step(card.inherited(), functools.partial(logits_of, whole))
    del whole
    # To the byte, since at this size the allocator's last segment is a large part of the room.
    with harness.room(card.inherited(), ROOM), jupyter_gpu.fitbatch():
        model = LOADING["to"](saved)
        for _ in range(8):
            logits_of(model)
        with mock.patch.object(Ahead, "start", autospec=True, side_effect=Ahead.start) as start:
            ours = copies_in_a_step(card.inherited(), lambda: logits_of(model))
    ahead = sum(call.args[2].nbytes() for call in start.mock_calls)
    assert shortfall < ours["copied"] - plain["copied"] < 1.2 * shortfall
    assert ahead > 0.9 * shortfall and ours["syncs"] == plain["syncs"]


@simulated_only
@pytest.mark.parametrize("what", ["activations", "state"])
def test_activations_and_optimizer_state_are_fetched_ahead_too(what):
    def make():
        if what == "activations":
            return harness.Job(lambda: harness.Net(depth=16), length=512, device="cuda")
        layers = (nn.Linear(256, 256) for _ in range(64))
        job = harness.Job(lambda: nn.Sequential(nn.Flatten(), *layers), rows=2, device="cuda")
        job.optimizer = torch.optim.AdamW(job.model.parameters(), foreach=False)
        return job

    job = make()
    size = 0.5 * cuda.peak_of(make().step) if what == "activations" else 2.2 * job.weights().nbytes
    with (
        harness.room(card.inherited(), size),
        harness.only_paged(),
        harness.weights_stay(),
        mock.patch.object(Ahead, "start", autospec=True, side_effect=Ahead.start) as start,
        jupyter_gpu.fitbatch() as fit,
    ):
        job.run()
    ahead = sum(call.args[2].nbytes() for call in start.mock_calls)
    assert job.distance(make().run()) < 1e-9 and ahead > 0.25 * fit.report.paged_bytes > 0


def test_the_storage_of_a_weight_that_is_away_is_its_own(saved):
    with too_large(saved) as model:
        away = [
            x for x in model.parameters() if not torch._C.TensorBase.untyped_storage(x).nbytes()
        ]
        storage, shared = away[0].untyped_storage(), copy.copy(away[1].data)
        assert away[0].any() and shared.is_cuda
        storage.fill_(0), shared.zero_()
        logits_of(model), logits_of(model)
        assert not (away[0].any() or away[1].any())


def test_a_changed_file_costs_no_other_tensor_its_data(saved, tmp_path):
    file = shutil.copy(saved / "model.safetensors", tmp_path)
    with cuda.room(ROOM), jupyter_gpu.fitbatch():
        own = [torch.full((MIB,), index, device="cuda") for index in range(4)]
        loaded = [tensor.cuda() for tensor in load_file(file).values()]
        os.utime(file, (0, 0))
    assert [tensor.unique().tolist() for tensor in own] == [[0], [1], [2], [3]]
    del loaded


def test_safetensors_saves_and_loads_it_as_a_model(saved, tmp_path):
    logits = logits_of(LOADING["to"](saved))
    with too_large(saved) as model:
        save_model(model.share_memory(), tmp_path / "state")
        assert not logits_of(scaled(model)).equal(logits)
        load_model(model, tmp_path / "state")
        assert logits_of(model).equal(logits)
