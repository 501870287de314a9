"""What users pass in place of one model: pipelines, and modules whose parts are called by others.

Libraries are looked for among the imported modules, so asking imports none of them.
"""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

_TRANSFORMERS_PIPELINE = "transformers.pipelines.base", "Pipeline"
_TRANSFORMERS_MODEL = "transformers.modeling_utils", "PreTrainedModel"
_DIFFUSERS_PIPELINE = "diffusers.pipelines.pipeline_utils", "DiffusionPipeline"
_DIFFUSERS_MODEL = "diffusers.models.modeling_utils", "ModelMixin"
_PEFT_MODEL = "peft.peft_model", "PeftModel"
# The modules of sentence-transformers that mix no tokens, or only those that the mask lets through.
_TOKENWISE = {"Pooling", "Dense", "Normalize", "LayerNorm", "Dropout"}


def require_model(verb: str, model: object, advice: str = "") -> None:
    if not (isinstance(model, nn.Module) or is_pipeline(model)):
        raise TypeError(
            f"{verb} takes a torch.nn.Module or a pipeline of transformers or diffusers, "
            f"not {type(model).__name__}{advice and '; '}{advice}"
        )


def is_pipeline(model: object) -> bool:
    return _is_a(model, _TRANSFORMERS_PIPELINE) or _is_a(model, _DIFFUSERS_PIPELINE)


def quantizable_model(pipeline: Any) -> nn.Module:
    """One module that holds what `quantize` should change."""
    model: nn.Module = (
        pipeline.model if _is_a(pipeline, _TRANSFORMERS_PIPELINE) else _Components(pipeline)
    )
    return model


def takes_prompts(model: nn.Module) -> bool:
    """Whether it stands for a diffusers pipeline that has a tokenizer."""
    return isinstance(model, _Components) and "tokenizer" in vars(model)["_pipeline"].components


def called_parts(model: Any) -> Iterator[nn.Module]:
    """The modules to compile, so that the usual ways to use `model` run plans."""
    if _is_a(model, _TRANSFORMERS_PIPELINE):
        yield from called_parts(model.model)
    elif _is_a(model, _DIFFUSERS_PIPELINE):
        for component in _modules_of(model).values():
            yield from called_parts(component)
    elif _is_a(model, _PEFT_MODEL):  # it only passes calls on, and minds which adapter is active
        yield from called_parts(model.get_base_model())
    elif _is_autoencoder(model):  # pipelines call its `encode` and `decode`
        yield from (model.encoder, model.decoder)
    elif type(model).forward is nn.Module.forward:  # a list or a dictionary of models
        for child in model.children():
            yield from called_parts(child)
    elif _is_sentence_model(model) and (inner := _transformers_within(model)):
        for each in inner:  # the pooling around them is not worth a trace
            yield from called_parts(each)
    else:
        yield model
        if _is_a(model, _TRANSFORMERS_MODEL) and hasattr(model, "get_text_features"):
            yield from _transformers_within(*model.children())  # CLIP's towers, called alone


def is_sentence_encoder(model: object) -> bool:
    return _is_a(model, ("sentence_transformers", "SentenceTransformer"))


def pools_real_tokens(encoder: Any, *args: Any, **kwargs: Any) -> bool:
    """Whether this call of a sentence encoder's `encode` reads no padded position."""
    try:
        call = inspect.signature(type(encoder).encode).bind(encoder, *args, **kwargs)
    except TypeError:
        return False  # `encode` will word that
    (first, *later), side = (
        encoder.children(),
        getattr(getattr(encoder, "tokenizer", None), "padding_side", None),
    )
    if call.arguments.get("output_value", "sentence_embedding") is None:  # all that there is
        return False
    is_known = type(first).__name__ == "Transformer" and all(
        type(x).__name__ in _TOKENWISE and _is_sentence_model(x) for x in later
    )
    takes_first = any("cls" in str(getattr(x, "pooling_mode", "cls")) for x in later[:1])
    return is_known and (side == "right" or not takes_first)


class _Components(nn.ModuleDict):
    """A diffusers pipeline as a module, less the autoencoder, whose errors reach the pixels."""

    def __init__(self, pipeline: Any) -> None:
        modules = _modules_of(pipeline).items()
        super().__init__({name: part for name, part in modules if not _is_autoencoder(part)})
        vars(self)["_pipeline"] = pipeline

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["_pipeline"](*args, **kwargs)


def _is_a(model: object, kind: tuple[str, str]) -> bool:
    return isinstance(model, getattr(sys.modules.get(kind[0]), kind[1], ()))


def _modules_of(pipeline: Any) -> dict[str, nn.Module]:
    return {name: x for name, x in pipeline.components.items() if isinstance(x, nn.Module)}


def _is_autoencoder(model: object) -> bool:
    halves = (getattr(model, name, None) for name in ("encoder", "decoder"))
    return _is_a(model, _DIFFUSERS_MODEL) and all(isinstance(x, nn.Module) for x in halves)


def _is_sentence_model(model: object) -> bool:
    return any(kind.__module__.startswith("sentence_transformers.") for kind in type(model).mro())


def _transformers_within(*modules: nn.Module) -> list[nn.Module]:
    """The outermost of transformers' models among these and within them."""
    return [
        found
        for module in modules
        for found in (
            [module]
            if _is_a(module, _TRANSFORMERS_MODEL)
            else _transformers_within(*module.children())
        )
    ]
