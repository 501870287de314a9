"""A quantized weight: its description and one packed buffer."""

from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from bitlathe.dispatch import record
from bitlathe.fit.inputs import Inputs
from bitlathe.fit.priors import settle_format
from bitlathe.fit.weights import fit_weight
from bitlathe.formats.canonical import (
    Header,
    deserialize,
    has_unsound_codes,
    read_header,
    sections,
    serialize,
    with_arrays,
)
from bitlathe.formats.default import ROWS, Use
from bitlathe.formats.names import dtype_name
from bitlathe.formats.panels import Panels
from bitlathe.formats.scheme import Scheme, as_scheme, weight_format
from bitlathe.formats.weights import FLOAT_DTYPES, Coded
from bitlathe.kernels.problems.linear import LookupProblem, RepackProblem
from bitlathe.kernels.tables.lookup import DEQUANTIZE
from bitlathe.kernels.tables.repack import REPACK
from bitlathe.ops._checksum import checksum
from bitlathe.ops._memo import Memo
from bitlathe.ops._operands import dense, is_observed, is_plain


class QWeight:
    """A quantized matrix `[outputs, inputs]`, or a stack of them. Make one with `from_float`."""

    def __init__(self, header: Header, buffer: Tensor, _description: str = "") -> None:
        if not isinstance(header, Header):
            raise TypeError("make a QWeight with QWeight.from_float(weight, scheme)")
        layout = Panels(header.format, header.shape)
        fits = buffer.dtype == torch.uint8 and buffer.shape == (layout.nbytes,)
        if not fits or not buffer.is_contiguous():
            raise ValueError(
                f"a weight of shape {list(header.shape)} as {header.format} needs {layout.nbytes} "
                f"contiguous bytes, not {dtype_name(buffer.dtype)} of shape {list(buffer.shape)}"
            )
        self._header = header
        self._description = _description or header.to_json()  # text, which a tracer can guard on
        self._layout = layout
        self._buffer = buffer
        # Operators keep their prepared calls on this weight here.
        self._prepared: Memo[Any] = Memo(most_keys=32)

    @classmethod
    def from_float(cls, weight: Tensor, scheme: Scheme | str = "int8") -> "QWeight":
        """Fit scales and offsets by least squares, and give each weight its nearest code."""
        return cls._fit(weight, as_scheme(scheme))

    @classmethod
    def _fit(
        cls,
        weight: Tensor,
        scheme: Scheme,
        inputs: Sequence[Inputs] | None = None,
        *,
        use: Use = ROWS,
    ) -> "QWeight":
        """With `inputs`, one for each matrix, minimize the error of the outputs instead."""
        if not isinstance(weight, Tensor) or weight.dtype not in FLOAT_DTYPES:
            found = dtype_name(weight.dtype) if isinstance(weight, Tensor) else type(weight)
            raise TypeError(
                f"a weight to quantize must be a float tensor of 16 bits or more, not {found}"
            )
        if weight.is_meta:
            raise ValueError("the weight is on the meta device, so it has no values to quantize")
        shape = tuple(weight.shape)
        header = Header(shape, weight.dtype, scheme, weight_format(scheme))  # checks the shape
        values, one_scale = dense(weight).detach(), scheme.group_size == "tensor"
        format, prior = settle_format(scheme, shape, lambda: [values], use)
        coded = fit_weight(values, format, inputs, one_scale=one_scale, prior=prior)
        return cls._from_coded(replace(header, format=format), coded)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._header.shape)

    @property
    def dtype(self) -> torch.dtype:
        """The float type that this weight stands for."""
        return self._header.dtype

    @property
    def device(self) -> torch.device:
        return self._buffer.device

    @property
    def scheme(self) -> Scheme:
        return self._header.scheme

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes

    @property
    def _input_range(self) -> tuple[float, float] | None:
        """The least and greatest input that calibration saw, if the scheme is static."""
        if not self._header.format.static:
            return None
        low, high = self._layout.extras_in(self._buffer)["input_range"].aminmax()
        return float(low), float(high)

    def to(self, device: torch.device | str) -> "QWeight":
        return QWeight(self._header, self._buffer.to(torch.device(device)))

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The float weight, in `dtype` or else the type it was made from."""
        dtype = dtype or self.dtype
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be one of torch's, such as torch.float32, not {dtype!r}")
        if is_dynamo_compiling() or is_observed():
            out: Tensor = torch.ops.bitlathe.dequantize(self._buffer, self._description, dtype)
            return out
        return self._decode(dtype)

    def __repr__(self) -> str:
        return f"QWeight({list(self.shape)}, {self._header.format}, {self.nbytes} bytes)"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the canonical bytes: the layout in memory is no promise."""
        return QWeight._from_canonical, (self._to_canonical(),)

    @classmethod
    def _from_coded(cls, header: Header, coded: Coded) -> "QWeight":
        with torch.inference_mode(False):  # the buffer must serve inside that mode and outside
            return cls(header, Panels(header.format, header.shape).pack(coded))

    @classmethod
    def _from_canonical(cls, data: Tensor) -> "QWeight":
        if has_unsound_codes(read_header(data)[0].format) or is_observed() or not is_plain(data):
            return cls._from_coded(*deserialize(data))
        header, stream, arrays = sections(data, checksum)
        layout = Panels(header.format, header.shape)
        choice, repack = REPACK.choose(RepackProblem(header.format.number.bits, data.device.type))
        record(choice)
        with torch.inference_mode(False):
            buffer = layout.without_codes(with_arrays(header, stream, arrays))
            repack(layout, stream, buffer)
            return cls(header, buffer)

    def _decode(self, dtype: torch.dtype) -> Tensor:
        choice, kernel = DEQUANTIZE.choose(
            LookupProblem(self._header.format, dtype, self.device.type)
        )
        record(choice)
        out = self._buffer.new_empty(self._header.shape, dtype=dtype)
        kernel(self._layout, self._buffer, None, out)
        return out

    def _to_canonical(self) -> Tensor:
        return serialize(self._header, self._layout.unpack(self._buffer))

    def _matrix(self, index: int) -> "QWeight":
        """One matrix of a stack, sharing its bytes."""
        buffer = self._buffer.view(self._layout.matrices, -1)[index]
        return QWeight(replace(self._header, shape=self._header.shape[-2:]), buffer)


def _from_shared(description: str, buffer: Tensor) -> QWeight:
    return QWeight(Header.from_json(description), buffer)


# A tensor goes to another process through shared memory, so it must outlive the pickling.
ForkingPickler.register(
    QWeight, lambda weight: (_from_shared, (weight._description, weight._buffer))
)


def require_qweight(weight: object) -> None:
    if not isinstance(weight, QWeight):
        raise TypeError(
            f"the weight must be a bitlathe.QWeight, not {type(weight).__name__}; "
            "QWeight.from_float makes one"
        )
