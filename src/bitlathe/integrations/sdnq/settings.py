"""What an SDNQ config says about one layer."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bitlathe.formats.catalog import number_named
from bitlathe.formats.numbers import Integer, Number
from bitlathe.formats.rotation import Rotation


@dataclass(frozen=True)
class Settings:
    key: str  # `<layer>.weight`, which patterns are tested against
    fields: Mapping[str, Any]

    @classmethod
    def of(cls, key: str, config: Mapping[str, Any]) -> "Settings":
        overrides = config.get("modules_quant_config") or {}
        own: Any = next((own for pattern, own in overrides.items() if _matches(key, [pattern])), {})
        return cls(
            key, {name: value for name, value in {**config, **own}.items() if value is not None}
        )

    @property
    def number(self) -> Number:
        usual = self.fields.get("weights_dtype", "int8")
        listed = self.fields.get("modules_dtype_dict", {})
        name = next((name for name in listed if _matches(self.key, listed[name])), usual)
        if floor := re.fullmatch(r"minimum_?\D*(\d+)\D*", name):
            bits = int(floor[1])
            raised = f"{'u' if 'uint' in name or bits <= 4 else ''}int{bits}"
            name = raised if held_number(usual).bits < bits else usual
        return held_number(name)

    def scale_number(self, part: str) -> Number:
        """Of the quantized `scale` or `zero_point`."""
        return held_number(self.fields.get(f"{part}_dtype", self.fields.get("scale_dtype")))

    def flag(self, name: str) -> bool:
        return bool(self.fields.get(name))

    def uses_matmul(self, shape: tuple[int, ...]) -> bool:
        """Whether a Linear or Conv of this shape was written for quantized matmul."""
        asked = self.flag("use_quantized_matmul" + "_conv" * (len(shape) > 2))
        listed = _matches(self.key, self.fields.get("modules_to_not_use_matmul", ()))
        return asked and not listed and all(side >= 32 and side % 16 == 0 for side in shape[:2])

    def feeds_matmul_directly(self) -> bool:
        """Whether native codes with one scale suit the matmul type, and are stored transposed."""
        number = self.number
        if number.name == "uint8" and self.written_before((0, 2, 2)):
            return False
        integer = isinstance(number, Integer)
        usual = "int8" if integer else "fp8" if number.bits < 16 else "fp16"
        matmul = held_number(self.fields.get("quantized_matmul_dtype", usual))
        return integer == isinstance(matmul, Integer) and number.bits <= matmul.bits

    def rotation(self, channels: int) -> Rotation | None:
        if not self.flag("use_hadamard"):
            return None
        old = self.written_before((0, 2, 0), "the rotation")
        wish = min(channels, self.fields.get("hadamard_group_size", 128 if old else 256))
        rotation = Rotation.fitting(channels, longest=1 << (wish - 1).bit_length())
        return Rotation(rotation.run, radix=2) if rotation and old else rotation

    def written_before(self, version: tuple[int, ...], changed: str | None = None) -> bool:
        """Each change came partway through its version; files that name it count as the later."""
        text = str(self.fields.get("sdnq_version", ""))
        written = tuple(map(int, re.findall(r"\d+", text)[:3]))
        if changed and written == version:
            warnings.warn(
                f"SDNQ changed {changed} during version {text}, so this checkpoint is ambiguous; "
                "it is read the later way",
                stacklevel=1,
            )
        return bool(written) and written < version


def held_number(name: object) -> Number:
    try:
        return number_named(name)
    except ValueError:
        raise ValueError(f"bitlathe has no format that holds SDNQ's {name}") from None


def _matches(key: str, patterns: Any) -> bool:
    def one(pattern: str) -> bool:
        if pattern.startswith("."):
            return key.startswith(pattern[1:])
        if "*" not in pattern:
            return pattern == key or pattern in key.split(".")
        position = 0  # a search for each piece in turn, so that no pattern can take long
        for index, piece in enumerate(re.split(r"\.?\*", pattern)):
            found = key.find(piece, position)
            if found < 0 or (index == 0 and found > 0):
                return False
            position = found + len(piece)
        return True

    return any(map(one, [patterns] if isinstance(patterns, str) else patterns))
