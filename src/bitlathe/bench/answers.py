"""Finding, among all that a model returns, the output by which it is judged."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.compat.torch import tree_leaves
from bitlathe.integrations.pretrained import Pretrained
from bitlathe.models.batches import Batch, arguments_of, call, in_eval_mode
from bitlathe.models.libraries import library_of

# The first of these that an output has is its main one. Two are from sentence-transformers.
_MAIN_KEYS = ("logits", "start_logits", "scores", "sentence_embedding")
# What timm, torchvision and most hand-written classifiers call their last layer.
_HEAD_NAMES = {"classifier", "fc", "head", "heads", "lm_head"}


@dataclass(frozen=True)
class Answer:
    values: Tensor  # `[positions, width]`, without the positions that are padding
    are_logits: bool
    next_tokens: Tensor | None = None  # for a causal language model, what followed each position


def answer(model: Any, batch: Batch, logits: bool | None = None) -> Answer:
    """Run the model. `logits` says whether it returns some; by default its names decide."""
    with torch.no_grad(), in_eval_mode(model), torch.random.fork_rng(devices=()):
        torch.default_generator.manual_seed(0)  # a model that samples draws the same numbers
        key, output = run(model, batch)
    if logits is None:
        logits = key.endswith("logits") if key else _ends_in_a_head(model, output)
    if logits and output.dim() == 4 and output.shape[1] == _label_count(model):
        output = output.movedim(1, -1)  # a class for each pixel
    args, kwargs = arguments_of(batch)
    decodes = "decoder_input_ids" in kwargs
    mask = kwargs.get("decoder_attention_mask" if decodes else "attention_mask")
    real = torch.ones(output.shape[:-1], dtype=torch.bool, device=output.device)
    if isinstance(mask, Tensor) and mask.shape == real.shape:
        real = mask.to(output.device, torch.bool)
    ids: Any = kwargs.get("input_ids", args[0] if args else None)
    if logits and Pretrained(model).is_causal and getattr(ids, "shape", None) == real.shape:
        followed = real[:, :-1] & real[:, 1:]
        return Answer(output[:, :-1][followed], True, ids.to(output.device)[:, 1:][followed])
    return Answer(output[real], logits and output.shape[-1] > 1)


def run(model: Any, batch: Batch) -> tuple[str, Tensor]:
    """The model's main output, with its name if it has one."""
    if library_of(model) is None:
        return _main_output(model, call(model, batch))
    if isinstance(batch, Mapping):
        batch = {name: _in_dtype(x, model.dtype) for name, x in batch.items()}
    return _main_output(model, call(model, batch, return_dict=True))


def _in_dtype(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if _is_float(value) else value


def _main_output(model: nn.Module, outputs: Any) -> tuple[str, Tensor]:
    named = [("", leaf) for leaf in tree_leaves(outputs)]
    if isinstance(outputs, Mapping):
        named = [*((key, outputs.get(key)) for key in _MAIN_KEYS), *outputs.items(), *named]
    floats = [(str(key), value) for key, value in named if _is_float(value)]
    # One number is a loss, or a similarity that says less than the embeddings beside it.
    floats.sort(key=lambda pair: pair[1].numel() == 1 and pair[0] not in _MAIN_KEYS)
    if not floats:
        raise ValueError(f"{type(model).__name__} returns no float tensor to compare")
    key, output = floats[0]
    return key, output if output.dim() else output[None]


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _ends_in_a_head(model: nn.Module, output: Tensor) -> bool:
    linears = [(path, each) for path, each in model.named_modules() if isinstance(each, nn.Linear)]
    return any(
        not _HEAD_NAMES.isdisjoint(path.split(".")) and last.out_features == output.shape[-1]
        for path, last in linears[-1:]
    )


def _label_count(model: nn.Module) -> int | None:
    return getattr(getattr(model, "config", None), "num_labels", None)
