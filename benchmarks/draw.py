"""How `fitbatch` fares on architectures that nobody here has chosen.

Each of a seeded draw from timm, torchvision and transformers trains at a small size on the
simulated card: plain, and then with half of the memory that its activations took.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import multiprocessing
import multiprocessing.connection
import random
import re
import subprocess
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from tests.support import card

CARD = card.plug_in() if __name__ == "__main__" else None  # before torch is imported

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import jupyter_gpu
from benchmarks import tables
from benchmarks.devices import freeze_heap, settled

COUNT, STEPS, BATCH = 60, 3, 16
MOST_WEIGHTS, MOST_FLOPS = 12e6, 12e9  # so that a step takes seconds on the CPU's kernels
ROUNDING = 2e-3  # of a gradient in float32, where a ReLU or a pooling may tip
PLAIN_LIMIT_S, TIME_LIMIT_S = 60, 240
SMALL = {
    32: "hidden_size d_model n_embd embed_dim dim embedding_size emb_dim",
    64: "intermediate_size d_ff ffn_dim n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers "
    "num_attention_heads num_key_value_heads num_heads n_head n_heads encoder_attention_heads "
    "decoder_attention_heads num_experts_per_tok",
    4: "num_experts num_local_experts n_routed_experts",
    16: "head_dim d_kv",
    128: "vocab_size",
    1: "pad_token_id bos_token_id eos_token_id",
}
Built = tuple[nn.Module, Callable[[], Tensor]]


class Outcome(NamedTuple):
    method: str
    has_batch_norm: bool = False
    reason: str = ""


def count_methods() -> None:
    """In a process of its own, since the card has to be there from the start."""
    if reason := card.why_unavailable():
        print(f"\nNo figures for the draw: {reason}")
    else:
        subprocess.run([sys.executable, "-m", "benchmarks.draw"], check=True)


def _names(seed: int) -> list[str]:
    """In the order of the draw. timm gives one model of each family."""
    import timm
    import torchvision
    from transformers.models.auto import modeling_auto as auto

    draw = random.Random(seed)
    families = [sorted(timm.list_models(module=each)) for each in sorted(timm.list_modules())]
    language = {*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES}
    lists = {
        "timm": [
            min(names, key=lambda name: (_rank(name), draw.random())) for names in families if names
        ],
        "torchvision": torchvision.models.list_models(torchvision.models),
        "transformers": sorted(language),
    }
    names = [f"{library}:{name}" for library, names in lists.items() for name in names]
    return draw.sample(names, len(names))


def _rank(name: str) -> int:
    """Those that call themselves small come first."""
    words = "atto", "femto", "pico", "nano", "xxs", "tiny", "_ti", "xs", "b0", "small"
    return next((place for place, word in enumerate(words) if word in name), len(words))


def _for_pictures(library: str, name: str) -> Built:
    import timm
    import torchvision

    create = timm.create_model if library == "timm" else torchvision.models.get_model
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        _check_size(model := create(name, num_classes=10))
        config = getattr(model, "pretrained_cfg", {})
        side = config["input_size"][-1] if config.get("fixed_input_size") else 96
        shape = BATCH // (2 if side > 96 else 1), 3, side, side
        model(torch.empty(shape))
    if counter.get_total_flops() > MOST_FLOPS:
        raise ValueError("too slow")
    model, x = create(name, num_classes=10).cuda().train(), torch.randn(shape).cuda()
    y = torch.randint(10, (len(x),)).cuda()
    return model, lambda: nn.functional.cross_entropy(model(x), y)


def _for_text(name: str) -> Built:
    import transformers
    from transformers.models.auto import modeling_auto as auto

    default = transformers.AutoConfig.for_model(name)
    sizes = {key: size for size, keys in SMALL.items() for key in keys.split()}
    config = type(default)(**{key: size for key, size in sizes.items() if key in vars(default)})
    is_masked = name in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    kind = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        _check_size(kind.from_config(config))
    model = kind.from_config(config).float().cuda().train()
    ids = torch.randint(2, 128, (BATCH, 48)).cuda()
    return model, lambda: model(input_ids=ids, labels=ids).loss


def _check_size(model: nn.Module) -> None:
    if sum(weight.numel() for weight in model.parameters()) > MOST_WEIGHTS:
        raise ValueError("too large")


def _train(model: nn.Module, loss: Callable[[], Tensor], after: Callable[[], Any]) -> Tensor:
    """Returns the last gradient. The weights stay as they are, so no rounding is blown up."""
    torch.manual_seed(1)
    random.seed(1)
    for _ in range(STEPS):
        model.zero_grad()
        loss().backward()
        after()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    return torch.cat([gradient.cpu().flatten() for gradient in gradients])


def _try(name: str, pipe: Connection) -> None:
    library, _, name = name.partition(":")
    torch.manual_seed(0)
    try:
        model, loss = _for_text(name) if library == "transformers" else _for_pictures(library, name)
        buffers = [(buffer, buffer.cpu().clone()) for buffer in model.buffers()]
        settled("cuda")
        expected = _train(model, loss, lambda: None)
        peak, floor = CARD.peak(), settled("cuda")
        assert expected.isfinite().all() and peak > 1.5 * floor
    except Exception:  # it does not train at this size, or its weights are most of its memory
        return None
    pipe.send(Outcome("stopped", reason="crashed, or took too long"))
    model.zero_grad()
    for buffer, values in buffers:
        buffer.copy_(values)
    has_batch_norm = any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in model.modules())
    notes, reports = io.StringIO(), []
    CARD.cap((peak + floor) // 2)
    try:
        with contextlib.redirect_stderr(notes), jupyter_gpu.fitbatch() as fit:
            got = _train(model, loss, lambda: reports.append(fit.report))
    except Exception as error:
        return pipe.send(Outcome("stopped", has_batch_norm, f"{error!r:.150}"))
    distance = float((got - expected).norm() / expected.norm())
    if fit.report.exact and not distance < ROUNDING:
        return pipe.send(Outcome("WRONG", has_batch_norm, f"off by {distance:.2g}"))
    before, last = reports[-2:]
    methods = [size.method for size in last.sizes if size not in before.sizes]
    method = "offload" if last.paged_bytes > before.paged_bytes else next(iter(methods), "whole")
    reasons = re.findall(r"since ([^.]*)", notes.getvalue()) or ["it is split, but not enough"]
    return pipe.send(Outcome(method, has_batch_norm, reasons[-1] * (method != "split")))


def _outcome(name: str) -> Outcome | None:
    """In a fork, which may crash. None for a model that does not train plain, or takes too long."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_try, args=(name, theirs))
    child.start()
    multiprocessing.connection.wait([ours, child.sentinel], PLAIN_LIMIT_S)
    if ours.poll():  # the plain steps have ended, and their time is not held against ours
        child.join(TIME_LIMIT_S)
    child.kill()
    outcome = None
    while ours.poll():
        outcome = ours.recv()
    return outcome


def main() -> None:
    import transformers

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.cuda._is_in_bad_fork = lambda: False  # unlike a real card, this one survives a fork
    parser = argparse.ArgumentParser("python -m benchmarks.draw", description=__doc__)
    parser.add_argument("names", nargs="*", help="such as timm:vit_tiny_patch16_224, for no draw")
    parser.add_argument("--count", type=int, default=COUNT)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chosen, count, seed = options.names, options.count, options.seed
    names = chosen or _names(seed)
    transformers.PreTrainedModel  # noqa: B018  imported once, before forking
    freeze_heap()
    tables.header("Those of the draw that are not split", "Model", "Method", "Reason")
    tally: Counter[tuple[bool, str]] = Counter()
    for name in names:
        if not chosen and tally.total() == count:
            break
        if outcome := _outcome(name):
            tally[outcome.has_batch_norm, outcome.method] += 1
            is_usual = outcome.method == ("recompute" if outcome.has_batch_norm else "split")
            if chosen or not is_usual:
                tables.row(name, outcome.method, outcome.reason)
    methods = "split", "recompute", "offload", "whole", "stopped", "WRONG"
    tables.header(f"The last step of {tally.total()} models, seed {seed}", "Models", *methods)
    for has_batch_norm, label in enumerate(("Without BatchNorm", "With BatchNorm")):
        tables.row(label, *(tally[bool(has_batch_norm), method] for method in methods))


if __name__ == "__main__":
    main()
