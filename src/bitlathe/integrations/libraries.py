"""The libraries whose models bitlathe saves and rebuilds. None is imported until it is needed."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bitlathe.integrations.extras import require
from bitlathe.models.recipe import Recipe


@dataclass(frozen=True)
class LoadOptions:
    """What `bitlathe.load` was asked for."""

    dtype: torch.dtype | None = None
    mesh: object = None
    trust_remote_code: bool = False

    def in_float32(self) -> "LoadOptions":
        """Unless another type was asked for. A narrower one would round `code * scale`."""
        return replace(self, dtype=self.dtype or torch.float32)


@dataclass(frozen=True)
class LazyLibrary:
    """A `Library` whose work is done by its *adapter*: the module of the same name here."""

    name: str
    base_classes: tuple[str, ...]  # of its models, by name
    extra: str | None = None  # that installs it

    @property
    def adapter_name(self) -> str:
        return f"{__package__}.{self.name}"

    @property
    def adapter(self) -> Any:
        require(self.name, self.extra)
        return import_module(self.adapter_name)

    def owns(self, module: nn.Module) -> bool:
        if self.name not in sys.modules:
            return False
        return any(
            kind.__name__ in self.base_classes and kind.__module__.startswith(f"{self.name}.")
            for kind in type(module).__mro__
        )

    def attach(self, model: nn.Module, recipe: Recipe | None) -> None:
        self.adapter.attach(model, recipe)

    def save(self, model: nn.Module, folder: Path) -> None:
        _require_no_empty_wrappers(model)
        # Once adapters have been put into a model, its own library saves nothing but them.
        (PEFT if vars(model).get("peft_config") else self).adapter.save(model, folder)


def _require_no_empty_wrappers(model: nn.Module) -> None:
    """They rename their layers' weights, and without an adapter nothing would build them again."""
    modules = list(model.modules())
    is_wrapped = any(type(module).__module__.startswith("peft.tuners.") for module in modules)
    if is_wrapped and not any(vars(module).get("peft_config") for module in modules):
        raise ValueError(
            "the model still has the wrappers of adapters that were deleted; "
            "bl.merge_adapters(model) takes them off"
        )


TRANSFORMERS = LazyLibrary("transformers", ("PreTrainedModel",), extra="hf")
DIFFUSERS = LazyLibrary("diffusers", ("ModelMixin",), extra="diffusers")
PEFT = LazyLibrary("peft", ("PeftModel",))
SENTENCE_TRANSFORMERS = LazyLibrary(
    "sentence_transformers", ("SentenceTransformer", "CrossEncoder", "BaseModel")
)

_BY_CONFIG_KEY = {"architectures": TRANSFORMERS, "_class_name": DIFFUSERS}
_WRAPPERS = {library.name: library for library in (PEFT, SENTENCE_TRANSFORMERS)}


def library_for(folder: Path, config: Mapping[str, Any]) -> LazyLibrary:
    """The one that can build the model of a checkpoint with this config."""
    for key, library in _BY_CONFIG_KEY.items():
        if key in config:
            return library
    raise ValueError(
        f"{folder} does not describe its architecture; build the model and pass it as `model=`"
    )


def wrapper_for(config: Mapping[str, Any]) -> LazyLibrary | None:
    """The library that held the checkpoint's model inside one of its own, if any did."""
    name = config["quantization_config"].get("wrapper")
    if name is not None and str(name) not in _WRAPPERS:
        raise ValueError(f"the checkpoint is a model of {name!r}; upgrade bitlathe to read it")
    return _WRAPPERS.get(name)
