"""Some rows and columns of a stored matrix, taken without decoding the rest."""

import math
from dataclasses import replace

from torch import Tensor

from bitlathe.formats.canonical import Header, decoded, sections
from bitlathe.formats.panels import BLOCK
from bitlathe.formats.streams import stream_bytes
from bitlathe.formats.weights import Coded, WeightFormat


def covering_columns(format: WeightFormat, wanted: range, columns: int) -> range:
    """`wanted`, widened to whole records, rotated runs and blocks, none of which can be cut."""
    if format.permuted and len(wanted) < columns:
        raise ValueError("its inputs are permuted, so they cannot be divided among ranks")
    unit = math.lcm(
        BLOCK, format.record_columns or 1, format.rotation.run if format.rotation else 1
    )
    start, stop = wanted.start - wanted.start % unit, wanted.stop + -wanted.stop % unit
    if format.rotation:  # a last run that overlaps the one before ties the two together
        tied = format.rotation.spans(columns)[1:]
        if tied and stop > (first := tied[0].start - tied[0].start % unit):
            return range(min(start, first), columns)
    return range(start, min(stop, columns))


def read_slice(data: Tensor, rows: range, columns: range) -> tuple[Header, Coded]:
    """The same numbers as the whole has there, for the columns that cover `columns`."""
    header, stream, arrays = sections(data)
    format, bits = header.format, header.format.number.bits
    columns = covering_columns(format, columns, header.shape[-1])

    def of(name: str, array: Tensor) -> Tensor:
        records = range(
            columns.start // (format.record_columns or 2**31), format.records(columns.stop)
        )
        spans: dict[str, tuple[range | None, ...]]
        spans = {"scaling": (rows, records), "down": (None, columns), "up": (None, rows)}
        spans["column_scales"] = (columns,)
        return array[tuple(map(_as_slice, spans.get(name, ())))]

    span = slice(stream_bytes(columns.start, bits), stream_bytes(columns.stop, bits))
    part = replace(header, shape=(len(rows), len(columns)))
    kept = {name: of(name, array) for name, array in arrays.items()}
    return part, decoded(part, stream[_as_slice(rows), span], kept)


def _as_slice(span: range | None) -> slice:
    return slice(None) if span is None else slice(span.start, span.stop)
