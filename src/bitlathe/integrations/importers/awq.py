"""AWQ in its usual version, GEMM.

qweight    [inputs, outputs / 8]    codes of 4 bits, packed along the outputs
qzeros     [groups, outputs / 8]    zero points, packed likewise
scales     [groups, outputs]
"""

from torch import Tensor

from bitlathe.formats.weights import Coded
from bitlathe.integrations.importers.layers import Importer, Layer, Settings
from bitlathe.integrations.importers.weights import group_size, unpacked, with_zero_points

_BITS = 4
_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word holds each of its eight outputs


def _check(settings: Settings) -> None:
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    bits = settings.get("bits", settings.get("w_bit", _BITS))
    if (version, bits) != ("gemm", _BITS):
        raise ValueError(f"bitlathe reads AWQ of 4 bits in version gemm, not {bits} in {version}")


def _by_output(words: Tensor, outputs: int) -> Tensor:
    eights: Tensor = unpacked(words, _BITS, outputs).unflatten(-1, (-1, 8))
    return eights[..., _NIBBLES].flatten(-2).T


def _read(layer: Layer) -> Coded:
    codes, zeros = (_by_output(layer.tensors[name], layer.rows) for name in ("qweight", "qzeros"))
    scales = layer.tensors["scales"].T
    size = group_size(layer.columns, scales.shape[1], layer.settings.get("group_size"))
    return with_zero_points(_BITS, codes, scales, zeros, size)


IMPORTER = Importer(("qweight", "qzeros", "scales"), _read, _check)
