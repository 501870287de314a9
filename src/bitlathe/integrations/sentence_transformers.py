"""sentence-transformers' models: a sequence of modules, each of which saves and loads itself.

Only those that hold a transformers model can read quantized weights back.
"""

import warnings
from pathlib import Path
from typing import Any, NoReturn

import sentence_transformers
from torch import nn

from bitlathe.integrations.libraries import SENTENCE_TRANSFORMERS, TRANSFORMERS, LoadOptions
from bitlathe.integrations.loading import loading_with
from bitlathe.models.checkpoints import folders
from bitlathe.models.checkpoints.saving import marked_as_quantized, note_buffer_types, save_state
from bitlathe.models.convert import attach_within, is_quantized
from bitlathe.models.libraries import library_models
from bitlathe.models.recipe import Recipe

_SETTINGS = "config_sentence_transformers.json"


def attach(model: nn.Module, recipe: Recipe | None) -> None:
    for module in model.children():
        attach_within(module, recipe)
        if _is_unreadable(module):
            vars(module)["save"] = _refuse_to_save
        elif vars(module).get("save") is _refuse_to_save:
            del module.save


def save(model: Any, folder: Path) -> None:
    inner = [owned for _, owned in library_models(next(model.children()))]
    has_one_root = len(inner) == 1 and TRANSFORMERS.owns(inner[0])
    if has_one_root and _saves_itself_whole(model, inner[0]):
        with marked_as_quantized(TRANSFORMERS, inner[0]):
            model.save_pretrained(str(folder), create_model_card=False)
        folders.add_to_config(folder, wrapper=SENTENCE_TRANSFORMERS.name)
        note_buffer_types(inner[0], folder)
        return
    save_state(model, folder)
    warnings.warn(
        "sentence-transformers cannot rebuild this model from a quantized checkpoint, so load it "
        "with bitlathe.load(folder, model=...)",
        stacklevel=1,
    )


def load(folder: Path, config: dict[str, Any], options: LoadOptions) -> Any:
    if options.mesh is not None:
        raise ValueError("a sentence-transformers model cannot be loaded on a device_mesh")
    if not (folder / "modules.json").is_file():  # the library would assume mean pooling
        raise ValueError(f"the checkpoint in {folder} is missing modules.json")
    name = str(folders.read_json(folder / _SETTINGS).get("model_type", "SentenceTransformer"))
    model_class: Any = getattr(sentence_transformers, name, None)
    if nn.Module not in getattr(model_class, "__mro__", ()):
        raise ValueError(f"sentence-transformers has no model class {name!r}")
    with loading_with(options):
        return model_class(
            str(folder),
            device="cpu",
            trust_remote_code=options.trust_remote_code,
            model_kwargs={"dtype": options.dtype or "auto"},
        )


def _saves_itself_whole(model: Any, root: nn.Module) -> bool:
    in_root = getattr(next(model.children()), "save_in_root", True)
    has_adapters = bool(vars(root).get("peft_config"))
    return in_root and not has_adapters and not any(map(_is_unreadable, model.children()))


def _is_unreadable(module: nn.Module) -> bool:
    """Whether it has quantized weights outside any transformers model."""
    if TRANSFORMERS.owns(module):
        return False
    own = nn.ParameterList(module.parameters(recurse=False))
    return is_quantized(own) or any(map(_is_unreadable, module.children()))


def _refuse_to_save(*_: object, **__: object) -> NoReturn:
    raise ValueError(
        "sentence-transformers reads quantized weights only inside its Transformer modules; leave "
        "the others in float with `layers=`, or use bitlathe.save and bitlathe.load(model=...)"
    )
