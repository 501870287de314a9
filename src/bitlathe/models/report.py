"""What became of each weight of a model."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from bitlathe.formats.names import dtype_name
from bitlathe.formats.scheme import Scheme
from bitlathe.models.convert import REASONS
from bitlathe.models.kinds import OTHER
from bitlathe.models.pipelines import is_pipeline, quantizable_model
from bitlathe.models.recipe import default_skip, obstacle
from bitlathe.models.sites import Site, find_sites
from bitlathe.nn._weight import QuantizedWeight


@dataclass(frozen=True)
class Row:
    name: str
    kind: str
    shape: tuple[int, ...]
    format: str
    scheme: Scheme | None  # None for a float weight
    nbytes: int
    float_nbytes: int
    error: float | None  # relative RMS; None for a float weight or one read from a checkpoint
    reason: str | None  # why it stayed float
    tied: tuple[str, ...]  # its other names


class Report(tuple[Row, ...]):
    """A row for every weight. The totals count all parameters and saved buffers, each once."""

    nbytes: int
    float_nbytes: int

    def __str__(self) -> str:
        lines = [("layer", "shape", "format", "bytes", "error", "")]
        for row in self:
            notes = [f"stayed float: {row.reason}"] * (row.reason is not None)
            notes += [f"tied to {', '.join(row.tied)}"] * bool(row.tied)
            shape, error = "x".join(map(str, row.shape)), f"{row.error or 0:.2%}"
            error = "" if row.error is None else error
            lines.append((row.name, shape, row.format, f"{row.nbytes:,}", error, "; ".join(notes)))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = [
            "  ".join(map("{:{}{}}".format, line, "<><>><", widths)).rstrip() for line in lines
        ]
        count = sum(row.scheme is not None for row in self)
        total = (
            f"{count} of {len(self)} weights quantized: {self.nbytes:,} bytes, "
            f"{self.nbytes / max(self.float_nbytes, 1):.2f} of {self.float_nbytes:,} in float"
        )
        return "\n".join([*table, total])

    __repr__ = __str__


def report(model: nn.Module) -> Report:
    """For each weight: its format, size and error, or why it stayed float. Print it for a table."""
    model = quantizable_model(model) if is_pipeline(model) else model
    rows = Report(map(_row, find_sites(model)))
    tensors = model.state_dict(keep_vars=True).values()
    unique = {id(tensor): tensor for tensor in tensors if isinstance(tensor, Tensor)}.values()
    rows.nbytes, rows.float_nbytes = sizes(unique)
    return rows


def _row(site: Site) -> Row:
    place, value = site.main, site.main.value()
    kind = type(place.module).__name__ if place.kind is OTHER else place.kind.name
    shape = () if nn.parameter.is_lazy(value) else tuple(value.shape)
    tied = tuple(other.name for other in site.places if other is not place)
    if isinstance(value, QuantizedWeight):
        header = value._qweight._header
        format, scheme, error, reason = str(header.format), header.scheme, value._error, None
    else:
        format, scheme, error = dtype_name(value.dtype), None, None
        noted = vars(place.module).get(REASONS, {}).get(place.attribute)
        reason = noted or obstacle(site) or default_skip(site) or "it has not been quantized"
    return Row(place.name, kind, shape, format, scheme, *sizes([value]), error, reason, tied)


def sizes(tensors: Iterable[Tensor]) -> tuple[int, int]:
    """Bytes as they are, and as they would be in float."""
    actual = in_float = 0
    for tensor in tensors:
        size = 0 if nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.itemsize
        actual += tensor._qweight.nbytes if isinstance(tensor, QuantizedWeight) else size
        in_float += size
    return actual, in_float
