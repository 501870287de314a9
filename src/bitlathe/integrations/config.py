"""The `quantization_config` that transformers and diffusers both accept."""

import json
from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import Any

from bitlathe.formats.scheme import Scheme
from bitlathe.models.checkpoints.folders import METHOD, quantization_config, recipe_in
from bitlathe.models.recipe import Layers, Recipe


class _Method(StrEnum):  # diffusers reads `.value`
    BITLATHE = METHOD


class BitlatheConfig:
    """Pass it to `from_pretrained` as `quantization_config` to quantize while loading.

    `scheme` and `layers` are those of `bitlathe.quantize`.
    """

    quant_method = _Method.BITLATHE

    def __init__(self, scheme: Scheme | str = "int8", *, layers: Layers | None = None) -> None:
        self._recipe = Recipe.of(scheme, layers)
        self._buffer_types: object = {}  # of the checkpoint that this was read from

    @property
    def scheme(self) -> Scheme:
        return self._recipe.scheme

    @property
    def layers(self) -> dict[str, Scheme | None]:
        return dict(self._recipe.layers)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "BitlatheConfig":
        config = config_for(recipe_in(fields))
        config._buffer_types = fields.get("buffer_types", {})
        return config

    def to_dict(self) -> dict[str, Any]:
        return quantization_config(self._recipe)

    to_diff_dict = to_dict

    def to_json_string(self, use_diff: bool = True) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"

    def update(self, **options: Any) -> dict[str, Any]:
        """The libraries offer loading options and get back those not used: here, all."""
        return options

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BitlatheConfig) and self._recipe == other._recipe

    def __repr__(self) -> str:
        return f"BitlatheConfig({self.scheme}, layers={self.layers})"


def config_for(recipe: Recipe) -> BitlatheConfig:
    return BitlatheConfig(recipe.scheme, layers=recipe.layers)
