"""How libraries with models and checkpoints of their own take part. `integrations` fills this."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from bitlathe.models.checkpoints.tensor_files import Readable
from bitlathe.models.recipe import Recipe


class Library(Protocol):
    @property
    def name(self) -> str: ...

    def require(self) -> Any:
        """Import the library, or say how to install it."""

    def owns(self, module: nn.Module) -> bool:
        """Whether this is one of the library's models. Asking imports nothing."""

    def attach(self, model: nn.Module, recipe: Recipe | None) -> None:
        """Tell the library how the model is quantized, or with None that it no longer is."""

    def wrote(self, config: dict[str, Any]) -> bool:
        """Whether a checkpoint's config describes one of the library's models."""

    def load(
        self, folder: Path, config: dict[str, Any], trust_remote_code: bool, mesh: object
    ) -> nn.Module:
        """Build the model and load all of its weights, or a rank's share of them, or raise."""


LIBRARIES: list[Library] = []

# Reads another quantizer's checkpoint, or returns None. It takes the folder, any model to load into
# and `trust_remote_code`, and gives the model with the tensors that our checkpoint would hold.
Translation = tuple[nn.Module, Mapping[str, Readable]]
TRANSLATORS: list[Callable[[Path, nn.Module | None, bool], Translation | None]] = []


def library_of(module: nn.Module) -> Library | None:
    return next((library for library in LIBRARIES if library.owns(module)), None)


def library_for(folder: Path, config: dict[str, Any]) -> Library:
    """The one that can build the model of a checkpoint with this config."""
    for library in LIBRARIES:
        if library.wrote(config):
            return library
    raise ValueError(
        f"{folder} does not describe its architecture; build the model and pass it as `model=`"
    )


def library_models(module: nn.Module) -> Iterator[tuple[Library, nn.Module]]:
    """The outermost such models within `module`: an adapter or a wrapper may hold them."""
    if library := library_of(module):
        yield library, module
    else:
        for child in module.children():
            yield from library_models(child)
