"""When `generate()` treats its prompts apart, how to take some of them, and how it pads results."""

from __future__ import annotations

import re
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

GENERATOR = sys.modules["transformers.generation.utils"].GenerationMixin

# These see the whole batch, keep state between calls, or ask for more than the tokens.
_WHOLE_BATCH = [
    "prefix_allowed_tokens_fn",
    "synced_gpus",
    "assistant_model",
    "streamer",
    "negative_prompt_ids",
    "custom_generate",
    "past_key_values",
    "encoder_outputs",
    "cache_implementation",
    "return_dict_in_generate",
    "max_time",
    "prompt_lookup_num_tokens",
    "assistant_early_exit",
    "token_healing",
    "guidance_scale",
]
_BY_PROMPT = re.compile(
    r"(Suppress\w+|Min\w*Length|Temperature|Top[KP]|MinP|RepetitionPenalty|NoRepeatNGram"
    r"|WhisperTimeStamp|MaxLength|EosToken|StopString)(Logits(Processor|Warper)|Criteria)"
)


class Prompts:
    """The arguments of one call of `generate`."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._model = model
        self._given = dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs
        sizes = {x.shape[:1] for x in self._given.values() if isinstance(x, Tensor)}
        self.count = next(iter(sizes.pop()), 0) if len(sizes) == 1 and len(args) < 3 else 0

    def _option(self, name: str) -> Any:
        configs = self._given.get("generation_config"), self._model.generation_config
        found = (getattr(config, name, None) for config in configs)
        return self._given.get(name, next((x for x in found if x is not None), None))

    @property
    def draws(self) -> bool:
        return bool(self._option("do_sample"))

    @property
    def tokens(self) -> int:
        """About the most that the cache holds for one prompt."""
        given = [x.shape[1] for x in self._given.values() if isinstance(x, Tensor) and x.dim() > 1]
        copies = max(self._option(name) or 1 for name in ("num_beams", "num_return_sequences"))
        new = self._option("max_new_tokens") or self._option("max_length") or 1
        return int(copies * (max(given, default=0) + new))

    def are_apart(self) -> bool:
        options = map(self._option, _WHOLE_BATCH)
        if self.count < 2 or any(x is not None and x is not False for x in options):
            return False
        steps = [
            x for k in ("logits_processor", "stopping_criteria") for x in self._given.get(k) or ()
        ]
        return all(
            type(step).__module__.startswith("transformers.")
            and _BY_PROMPT.fullmatch(type(step).__name__)
            for step in steps
        ) and not any("capacity" in key for key in vars(self._model.config.get_text_config()))

    def taken(self, start: int, stop: int) -> dict[str, Any]:
        """They keep the padding of the whole batch, which limits on the length count."""
        return {k: x[start:stop] if isinstance(x, Tensor) else x for k, x in self._given.items()}

    def joined(self, parts: list[Tensor]) -> Tensor | None:
        """None where the whole batch would have given other tokens."""
        length, end = max(part.shape[1] for part in parts), self._option("eos_token_id")
        if length >= min(map(_fixed_positions, self._model.modules())):
            return None
        if end is None:
            return torch.cat(parts) if all(part.shape[1] == length for part in parts) else None
        pad = self._option("pad_token_id")
        if pad is None or (not pad and (self._option("num_beams") or 1) > 1):  # as beam search does
            pad = torch.as_tensor(end).flatten()[0]
        return torch.cat([F.pad(x, (0, length - x.shape[1]), value=int(pad)) for x in parts])


def _fixed_positions(module: nn.Module) -> float:
    """Beyond this length, some rotary embeddings are scaled by the batch's longest sequence."""
    if not re.search("dynamic|longrope", str(vars(module).get("rope_type"))):
        return torch.inf
    config: Any = module.config
    found = getattr(config, "rope_parameters", {}).get("original_max_position_embeddings")
    return float(found or config.max_position_embeddings)
