"""How libraries with models and checkpoints of their own take part. `integrations` fills this."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from torch import nn

from bitlathe.models.recipe import Recipe


class Library(Protocol):
    def owns(self, module: nn.Module) -> bool:
        """Whether this is one of the library's models. Asking imports nothing."""

    def attach(self, model: nn.Module, recipe: Recipe | None) -> None:
        """Tell the library how the model is quantized, or with None that it no longer is."""

    def save(self, model: nn.Module, folder: Path) -> None:
        """Fill an empty folder with a checkpoint that describes its own architecture."""


LIBRARIES: list[Library] = []


def library_of(module: nn.Module) -> Library | None:
    return next((library for library in LIBRARIES if library.owns(module)), None)


def library_models(module: nn.Module) -> Iterator[tuple[Library, nn.Module]]:
    """The outermost such models within `module`: an adapter or a wrapper may hold them."""
    if library := library_of(module):
        yield library, module
    else:
        for child in module.children():
            yield from library_models(child)
