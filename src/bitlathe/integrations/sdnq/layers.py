"""One SDNQ layer as a bitlathe weight, with the same codes, scales and factors."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from bitlathe.formats.canonical import Header, serialize
from bitlathe.formats.catalog import NUMBERS
from bitlathe.formats.numbers import Float, Integer, Number
from bitlathe.formats.scheme import Scheme
from bitlathe.formats.weights import Coded, WeightFormat
from bitlathe.integrations.sdnq.packing import flat_codes, is_native
from bitlathe.integrations.sdnq.settings import Settings
from bitlathe.models.sites import Site
from bitlathe.nn._weight import Arrangement

# A quantized scale or offset is itself scaled and shifted by these tensors.
_SECOND_LEVEL = {
    "scale": ("scale_2", "scale_zero_point"),
    "zero_point": ("zero_point_scale", "zero_point_2"),
}
PARTS = ("weight", "svd_up", "svd_down", *_SECOND_LEVEL, *sum(_SECOND_LEVEL.values(), ()))


@dataclass(frozen=True)
class Layer:
    site: Site
    settings: Settings
    tensors: Mapping[str, Tensor]  # by their names in PARTS

    def converted(self) -> Tensor:
        """Canonical bytes; or, where no format of ours holds it as arranged, the exact floats."""
        arrangement = self.site.arrangement()
        obstacle = self._obstacle(arrangement)
        if obstacle is None:
            coded = self._coded(arrangement)
            if coded.format.group != 1:
                return serialize(self._header(coded), coded)
            obstacle = "its groups run across the outputs"
        warnings.warn(f"{self.site.main.name} is loaded in float: {obstacle}", stacklevel=1)
        return self._coded(self._plain).values().view(self._shape)

    @cached_property
    def _shape(self) -> tuple[int, ...]:
        return tuple(self.site.main.value().shape)

    @property
    def _plain(self) -> Arrangement:
        """`[d0, the rest]`, the view in which SDNQ rotates and factors."""
        shape = self._shape
        return Arrangement(shape, tuple(range(len(shape))), (shape[0], math.prod(shape[1:])))

    @property
    def _is_transposed_convolution(self) -> bool:
        return getattr(self.site.main.module, "transposed", False) is True

    @property
    def _uses_matmul(self) -> bool:
        never = self._is_transposed_convolution or isinstance(self.site.main.module, nn.Embedding)
        return not never and self.settings.uses_matmul(self._shape)

    def _obstacle(self, arrangement: Arrangement) -> str | None:
        same_rows = arrangement.axes[0] == 0 and arrangement.stored == self._plain.stored
        same_columns = math.prod(self._shape[2:]) == 1 or arrangement.axes == self._plain.axes
        if self.settings.rotation(self._shape[1]) and not (same_rows and same_columns):
            return "its Hadamard rotation runs across the taps of a filter"
        if "svd_up" in self.tensors and not same_rows:
            return "its low-rank factors run across the outputs"
        if self.settings.flag("use_codebook") and self.settings.number.bits > 8:
            return "its codebook has more than 256 levels"
        return None

    def _coded(self, arrangement: Arrangement) -> Coded:
        codebook = self.settings.flag("use_codebook")
        number, codes = self._codes(self.tensors["weight"], self.settings.number)
        if codes.numel() != math.prod(self._shape):
            raise ValueError(f"{codes.numel()} codes are stored for the shape {list(self._shape)}")
        scaling, owners = self._scaling(1 << number.bits if codebook else 1)
        if self._is_stored_transposed():
            codes = codes.view(-1, self._shape[0]).T
        if scaling.shape[1] == 2 and not codebook and isinstance(number, Integer):
            scaling[:, 1] -= scaling[:, 0] * number.zero_code  # our codes count from the offset

        owners = arrangement.to_stored(owners.reshape(self._shape))
        changes = (owners[:, 1:] != owners[:, :-1]).any(0).nonzero().flatten() + 1
        group = math.gcd(*changes.tolist()) or None
        extras = self._factors(arrangement) if "svd_up" in self.tensors else {}
        format = WeightFormat(
            number,
            group,
            offset=scaling.shape[1] == 2 and not codebook,
            scale_dtype=_narrowest(scaling),
            codebook="group" if codebook else None,
            rotation=self.settings.rotation(self._shape[1]),
            rank=len(extras.get("up", ())),
            factor_dtype=_narrowest(*extras.values()),
        )
        return Coded(
            format,
            arrangement.to_stored(codes.reshape(self._shape)),
            scaling.to(format.scale_dtype)[owners[:, :: group or owners.shape[1]]],
            {name: factor.to(format.factor_dtype) for name, factor in extras.items()},
        )

    def _header(self, coded: Coded) -> Header:
        format = coded.format
        scheme = Scheme(
            format.number.name,
            matmul="auto" if self._uses_matmul else "dequantize",
            group_size=format.group or "row",
            offset="auto" if format.codebook else format.offset,
            svd_rank=format.rank,
            hadamard=format.rotation is not None,
            codebook=format.codebook is not None,
        )
        return Header(tuple(coded.codes.shape), torch.float32, scheme, format)

    def _codes(self, stored: Tensor, number: Number) -> tuple[Number, Tensor]:
        """Flat, and in another number format if the writer meant other levels by this name."""
        codes = flat_codes(stored, number)
        if isinstance(number, Integer) and not number.signed and 8 < number.bits < 16:
            warnings.warn(
                f"SDNQ loses each group's largest weight when it writes {number.name}, "
                "so this checkpoint may be far from its model",
                stacklevel=1,
            )
        packed_float = isinstance(number, Float) and not is_native(number)
        if packed_float and self.settings.written_before((0, 2, 2), "its small floats"):
            assert isinstance(number, Float)
            return _without_subnormals(number, codes)
        return number, codes

    def _is_stored_transposed(self) -> bool:
        stored, scale, outputs = self.tensors["weight"], self.tensors["scale"], self._shape[0]
        if not is_native(self.settings.number) or stored.dim() != 2 or stored.shape[1] != outputs:
            return False
        if len(stored) != outputs or len(self._shape) > 2:
            return True
        if scale.numel() > 1 or "scale_2" in self.tensors:
            return scale.shape == (1, outputs)
        return self._uses_matmul and self.settings.feeds_matmul_directly()

    def _scaling(self, levels: int) -> tuple[Tensor, Tensor]:
        """`[groups, parts]` in float32, and the number of each weight's group."""
        scale = self._floats("scale")
        (d0, d1), taps = self._shape[:2], math.prod(self._shape[2:])
        count = len(scale) // levels
        groups = count // (d0 * taps)
        # Weights as [outer, members, inner]: a group is all members at one outer and inner place.
        if count == 1:
            outer, inner = 1, 1
        elif self._is_stored_transposed():
            outer, inner = d0, 1
        elif self._is_transposed_convolution:
            outer, inner = (1, d1 * taps) if count == d1 * taps else (d0, groups * taps)
        else:
            outer, inner = d0 * groups, taps
        if not count or outer * inner * levels != len(scale) or d0 * d1 * taps % count:
            raise ValueError(f"{len(scale)} scales do not suit the shape {list(self._shape)}")
        parts = [scale.view(outer, levels, inner).mT.flatten(0, 1)]
        if "zero_point" in self.tensors:
            parts.append(self._floats("zero_point").view(count, 1))
        owners = torch.arange(count, dtype=torch.int32).view(outer, 1, inner)
        return torch.cat(parts, dim=1), owners.expand(-1, d0 * d1 * taps // count, -1)

    def _floats(self, part: str) -> Tensor:
        factor, shift = (self.tensors.get(name) for name in _SECOND_LEVEL[part])
        if factor is None:
            return self.tensors[part].float().flatten()
        number, codes = self._codes(self.tensors[part], self.settings.scale_number(part))
        if factor.numel() > 1:  # a codebook
            return factor.float().flatten()[codes.long()]
        values = number.decode(codes) * factor.float().flatten()
        return values if shift is None else values + shift.float().flatten()

    def _factors(self, arrangement: Arrangement) -> dict[str, Tensor]:
        up, down = self.tensors["svd_up"].float(), self.tensors["svd_down"].float()
        up, down = (up, down.T) if self._uses_matmul else (up.T, down)
        if (up.shape[1], *down.shape) != (self._shape[0], len(up), self._plain.stored[1]):
            raise ValueError(f"its low-rank factors do not suit the shape {list(self._shape)}")
        columns = torch.arange(down.shape[1]).view(self._shape[1:]).expand(self._shape)
        return {"up": up, "down": down[:, arrangement.to_stored(columns)[0]]}


def _narrowest(*arrays: Tensor) -> torch.dtype:
    exact = all(torch.equal(array.bfloat16().float(), array) for array in arrays)
    return torch.bfloat16 if exact else torch.float32


def _without_subnormals(number: Float, codes: Tensor) -> tuple[Number, Tensor]:
    """Early writers took exponent 0 for one more binade. A bit more of exponent holds those."""
    name = f"float{number.bits + 1}_e{number.exponent + 1}m{number.fraction}fn"
    name += "" if number.signed else "u"
    wider = NUMBERS.get(f"{name}_sdnq") or NUMBERS.get(name)
    if wider is None:
        raise ValueError(f"bitlathe has no format that holds {number.name} from before SDNQ 0.2.2")
    levels = number.decode(codes)
    early = (levels + levels.sign() * number.smallest_normal) / 2
    return wider, wider.encode(torch.where(levels.abs() < number.smallest_normal, early, levels))
