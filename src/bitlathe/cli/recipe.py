"""From the options that say how to quantize, to a quantized model."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

import bitlathe as bl
from bitlathe.cli import output
from bitlathe.cli.fitting import Fitting
from bitlathe.formats.names import dtype_name, look_up
from bitlathe.integrations import pretrained
from bitlathe.integrations.pretrained import Pretrained
from bitlathe.integrations.source import Source
from bitlathe.models.checkpoints.folders import METHOD

_DTYPES = {dtype_name(dtype): dtype for dtype in (torch.float32, torch.bfloat16, torch.float16)}
_FLOAT = ("float", "none")


@dataclass(frozen=True)
class Recipe:
    scheme: bl.Scheme
    layers: dict[str, bl.Scheme | None]
    dtype: torch.dtype
    given: bool  # whether the user said anything about how to quantize
    fitting: Fitting = field(default_factory=Fitting)

    @classmethod
    def parse(
        cls,
        scheme: str | None,
        matmul: str | None,
        group_size: str | None,
        layers: list[str] | None,
        dtype: str,
    ) -> "Recipe":
        route = "auto" if matmul is None else matmul
        size: Any = "auto" if group_size is None else group_size
        return cls(
            bl.Scheme(
                "int8" if scheme is None else scheme,
                matmul=route,
                group_size=int(size) if size.isdecimal() else size,
            ),
            _parse_layers(layers or [], route),
            look_up("dtype", dtype, _DTYPES),
            given=any((scheme, matmul, group_size, layers)),
        )

    def refined(self, fitting: Fitting, **refinements: Any) -> "Recipe":
        """With more fields of the scheme."""
        scheme = replace(self.scheme, **refinements)
        if scheme.static and not fitting.calibrates:
            raise ValueError("--static needs --calibration FILE or --self-calibrate")
        given = self.given or scheme != self.scheme or fitting.needs_the_model
        return replace(self, scheme=scheme, fitting=fitting, given=given)

    @property
    def label(self) -> str:
        return "mixed widths" if self.fitting.chooses_widths else self.scheme.weights

    def load(self, source: Source) -> Pretrained:
        with output.step(f"Loading {source.name}"):
            return pretrained.load(source, self.dtype)

    def apply(self, subject: Pretrained) -> Any:
        """Quantize the subject's model in place, and return it."""
        keywords = self.fitting.keywords(subject)
        with output.step(f"Quantizing to {self.label}") as progress:
            return bl.quantize(
                subject.model, self.scheme, layers=self.layers, progress=progress, **keywords
            )

    def load_quantized(self, source: Source) -> Pretrained:
        """A saved model as it is, or a float one quantized now."""
        if source.quantized_by != METHOD:
            source.require_float()
            subject = self.load(source)
            self.apply(subject)
            return subject
        self.require_unspoken(source)
        return self.load(source)

    def require_unspoken(self, saved: Source) -> None:
        if self.given:
            raise ValueError(
                f"{saved.name} is already quantized; "
                "leave out --scheme and the other options that say how to quantize"
            )


def _parse_layers(rules: list[str], route: str) -> dict[str, bl.Scheme | None]:
    layers: dict[str, bl.Scheme | None] = {}
    for rule in rules:
        pattern, _, name = (part.strip() for part in rule.rpartition("="))
        if not pattern or not name:
            raise ValueError(
                f"--layer takes PATTERN=SCHEME, such as '*.down_proj=int8', not {rule!r}"
            )
        if pattern in layers:
            raise ValueError(f"--layer names {pattern!r} twice")
        layers[pattern] = None if name.lower() in _FLOAT else bl.Scheme(name, matmul=route)
    return layers
