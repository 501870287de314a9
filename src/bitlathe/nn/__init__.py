"""Drop-in layers on quantized weights. Only the names in `__all__` are public."""

from bitlathe.nn import _attention, _functions, _operators  # noqa: F401  (handlers register)
from bitlathe.nn._conv import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from bitlathe.nn._layers import Embedding, Linear
from bitlathe.nn._recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Embedding",
    "GRUCell",
    "LSTMCell",
    "Linear",
    "RNNCell",
]
