"""Loading a transformers or diffusers model as the class that its configuration names."""

import copy
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from bitlathe.compat.transformers_loading import dropped_in_silence
from bitlathe.integrations import hub
from bitlathe.integrations.architectures import named_class
from bitlathe.integrations.deferring import deferring
from bitlathe.integrations.extras import require
from bitlathe.integrations.importers import gguf
from bitlathe.integrations.libraries import (
    SENTENCE_TRANSFORMERS,
    TRANSFORMERS,
    LoadOptions,
    wrapper_for,
)
from bitlathe.integrations.load import load as load_checkpoint
from bitlathe.integrations.source import Source
from bitlathe.jit.settings import verbose
from bitlathe.models.checkpoints import folders
from bitlathe.models.checkpoints.tensor_files import stored_in
from bitlathe.models.wording import listed

# Given none of these, transformers makes up a tokenizer with an empty vocabulary.
_PREPROCESSOR_FILES = ("tokenizer*", "vocab*", "*.model", "*processor_config.json")


@dataclass(frozen=True)
class Pretrained:
    model: Any
    preprocessor: Any = None  # a tokenizer, or a processor of images, sound or several kinds

    @property
    def tokenizer(self) -> Any:
        found = getattr(self.preprocessor, "tokenizer", self.preprocessor)
        return found if hasattr(found, "encode") else None

    @property
    def reads_text(self) -> bool:
        return getattr(self.model, "main_input_name", None) == "input_ids"

    @property
    def writes_text(self) -> bool:
        """Whether it generates text from text."""
        return self.reads_text and bool(self.model.can_generate())

    @property
    def is_causal(self) -> bool:
        return self.writes_text and not self.model.config.is_encoder_decoder

    def at_most_context(self, tokens: int) -> int:
        config = self.model.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or 0
        return min(tokens, positions) if positions > 0 else tokens

    def twin(self) -> "Pretrained":
        """A copy to quantize. It shares the float weights' memory until they are replaced."""
        shared: dict[int, Any] = {
            id(weight): nn.Parameter(weight.detach(), weight.requires_grad)
            for weight in self.model.parameters()
        }
        return replace(self, model=copy.deepcopy(self.model, shared))


def load(source: Source, dtype: torch.dtype = torch.float32, *, head: bool = True) -> Pretrained:
    """A float model in `dtype`, or a quantized one as it was saved.

    With `head=False`, a transformers model is loaded without its task's last layers.
    """
    library = _library_for(source)
    diffusion = library.__name__ == "diffusers"
    if not verbose():
        library.utils.logging.set_verbosity_error()
    library.utils.logging.disable_progress_bar()
    if not diffusion:
        _require_trust(library, source)
    if source.is_checkpoint and wrapper_for(source.config) is SENTENCE_TRANSFORMERS:
        # The commands run only the transformers model inside, as they do when it is in float.
        options = LoadOptions(trust_remote_code=source.trust_remote_code)
        model = TRANSFORMERS.adapter.load(hub.fetch(source.name), source.config, options)
    elif source.is_checkpoint:
        model = load_checkpoint(source.name, trust_remote_code=source.trust_remote_code)
    elif diffusion:
        model = _load_weights(_diffusers_class(library, source), source, torch_dtype=dtype)
    else:
        model = _load_weights(
            _transformers_class(library, source) if head else library.AutoModel,
            source,
            whole=head,
            dtype="auto" if source.quantized_by else dtype,
            trust_remote_code=source.trust_remote_code,
        )
    return Pretrained(model.eval(), None if diffusion else _load_preprocessor(library, source))


def load_deferred(source: Source, dtype: torch.dtype) -> tuple[Pretrained, list[Path]]:
    """A float model whose weights are still in their files, and those files."""
    with deferring(_library_for(source).__name__) as files:
        subject = load(source, dtype)
    config = source.file("config.json")
    pickles = sorted(config.parent.glob("*.bin")) if config else []  # these were read whole
    return subject, files or pickles


def _library_for(source: Source) -> Any:
    diffusion = "_class_name" in source.config
    return require("diffusers", "diffusers") if diffusion else require("transformers", "hf")


def _require_trust(transformers: Any, source: Source) -> None:
    known = source.config.get("model_type") in transformers.CONFIG_MAPPING
    if "auto_map" in source.config and not known and not source.trust_remote_code:
        raise ValueError(
            f"{source.name} comes with its own Python code; to run it, pass --trust-remote-code"
        )


def _diffusers_class(diffusers: Any, source: Source) -> Any:
    name = source.config["_class_name"]
    if not hasattr(diffusers, name):
        raise ValueError(f"{source.name} is a {name}, which this version of diffusers lacks")
    return getattr(diffusers, name)


def _transformers_class(transformers: Any, source: Source) -> Any:
    if named := named_class(source.config, source.trust_remote_code):
        return named
    config = type(transformers.AutoConfig.from_pretrained(source.name, trust_remote_code=False))
    if source.config.get("num_classes") and "pretrained_cfg" in source.config:  # a model of timm
        return transformers.AutoModelForImageClassification
    heads = (  # BERT has a causal head too, so the order matters
        (transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, transformers.AutoModelForSeq2SeqLM),
        (transformers.MODEL_FOR_MASKED_LM_MAPPING, transformers.AutoModel),
        (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.AutoModelForCausalLM),
    )
    return next((auto for configs, auto in heads if config in configs), transformers.AutoModel)


def _load_weights(model_class: Any, source: Source, *, whole: bool = True, **options: Any) -> Any:
    try:
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(0)  # what the files lack is the same in every load
            model, found = model_class.from_pretrained(
                source.name, output_loading_info=True, ignore_mismatched_sizes=True, **options
            )
    except SafetensorError as error:
        raise ValueError(f"the weights in {source.name} are damaged: {error}") from error
    if found["mismatched_keys"]:
        name, saved, expected = min(found["mismatched_keys"])
        raise ValueError(
            f"in {source.name}, {name} has shape {list(saved)}, "
            f"but config.json asks for {list(expected)}"
        )
    if missing := sorted(found["missing_keys"]):
        warnings.warn(f"{source.name} lacks {listed(missing)}: left random", stacklevel=2)
    if whole:
        _warn_of_unused(model, source, sorted(found["unexpected_keys"]))
    return model


def _warn_of_unused(model: Any, source: Source, unexpected: list[str]) -> None:
    own = set(model.state_dict())
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    skipped = dropped_in_silence(model, _stored_keys(source))
    skipped = [key for key in skipped if own.isdisjoint((key, prefix + key))]
    if unused := sorted({*unexpected, *skipped}):
        warnings.warn(
            f"{type(model).__name__} has no place for these tensors of {source.name}, so they are "
            f"left out: {listed(unused)}",
            stacklevel=3,
        )


def _stored_keys(source: Source) -> list[str]:
    """Those in the safetensors files that have just been loaded."""
    config = source.file(folders.CONFIG)
    try:
        return list(stored_in(*folders.weight_files(config.parent))) if config else []
    except FileNotFoundError:
        return []


def _load_preprocessor(transformers: Any, source: Source) -> Any:
    folder = Path(source.name)
    if source.is_folder and not any(any(folder.glob(files)) for files in _PREPROCESSOR_FILES):
        return None
    try:
        if source.quantized_by == "gguf":
            return gguf.tokenizer_in(folder)
        return transformers.AutoProcessor.from_pretrained(
            source.name, trust_remote_code=source.trust_remote_code
        )
    except (ImportError, OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        warnings.warn(f"going on without a tokenizer or processor: {cause}", stacklevel=2)
        return None
