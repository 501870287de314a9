"""What a transformers model is traced with, in place of its cache, its masks and its attention.

A layer calls `cache.update(key, value)` and hands the result to its attention function. Our
`update` returns placeholders, and our attention function knows them by their identity. If the model
does anything else with them, or with a mask, it is not one that our cache can serve.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
import transformers
from torch import Tensor, nn
from transformers.cache_utils import CacheLayerMixin
from transformers.masking_utils import AttentionMaskInterface

from bitlathe.compat.torch import unobserved
from bitlathe.formats.pages import CacheFormat, HeadLayout
from bitlathe.generation.cache import CachedLayer, CacheLayout
from bitlathe.integrations.generation import DeclinedError, require
from bitlathe.ops._attention import CACHED_ATTENTION_OP

IMPLEMENTATION = "bitlathe"
# Options of an attention function that the mask and the runs make needless.
_NEEDLESS = {"position_ids", "use_cache", "sliding_window", "output_attentions", "return_dict"}


class Mask:
    """Says what the mask would have held. It is no tensor, so a model that reads it fails."""

    def __init__(self, is_causal: bool, window: int | None, hides_padding: bool) -> None:
        self.is_causal, self.window, self.hides_padding = is_causal, window, hides_padding


class Unknown:
    """The length of a ragged batch's cache, where each sequence has its own."""

    def _refuse(self, *_: object) -> NoReturn:
        raise DeclinedError("the model reads its cache's length, and not only its positions")

    __bool__ = __eq__ = __gt__ = __lt__ = __index__ = __add__ = __radd__ = __sub__ = _refuse


class Stored(NamedTuple):
    """What a pair of placeholders stands for."""

    layer: int
    keys: Tensor
    values: Tensor
    is_source: bool


@dataclass
class Tracing:
    """One trace's findings."""

    format: CacheFormat
    runs: Tensor
    source_runs: Tensor
    follows_sdpa: bool  # the model's own attention is torch's, which ignores unknown options
    layout: CacheLayout = field(default_factory=CacheLayout)
    source_layout: CacheLayout = field(default_factory=CacheLayout)
    hides_source_padding: bool = False
    has_bias: bool = False
    stored: dict[int, Stored] = field(default_factory=dict)  # by the identity of the keys
    unwritten: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # by layer

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _TRACING.set(self)
        try:
            yield
        finally:
            _TRACING.reset(token)

    def place(self, stored: Stored, window: int | None) -> CachedLayer:
        layout = self.source_layout if stored.is_source else self.layout
        if stored.layer not in layout.layers:
            _, heads, _, depth = stored.keys.shape
            head = HeadLayout(self.format, int(depth), int(stored.values.shape[3]))
            layout.add(stored.layer, int(heads), head, window)
        require(layout.layers[stored.layer].window == window, "two windows share one layer's keys")
        return layout.layers[stored.layer]


_TRACING: ContextVar[Tracing] = ContextVar("tracing")


class Layer(CacheLayerMixin):  # type: ignore[misc]
    def __init__(self, index: int, past: Any, is_sliding: bool = False) -> None:
        super().__init__()
        self.index, self.past, self.is_sliding, self.is_initialized = index, past, is_sliding, True

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        require(self.keys is None and keys.dim() == 4, "a layer has an unusual use for its cache")
        _TRACING.get().unwritten[self.index] = keys, values
        past = 0 if isinstance(self.past, Unknown) else self.past
        shapes = ((*x.shape[:2], past + x.shape[2], x.shape[3]) for x in (keys, values))
        return self.hold(*(keys.new_empty(shape) for shape in shapes), is_source=False)

    def hold(self, keys: Tensor, values: Tensor, *, is_source: bool) -> tuple[Tensor, Tensor]:
        self.keys, self.values = keys, values
        _TRACING.get().stored[id(keys)] = Stored(self.index, keys, values, is_source)
        return keys, values

    def get_seq_length(self) -> Any:
        return self.past

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return query_length, 0

    def get_max_length(self) -> int:
        return -1

    def lazy_initialization(self, *_: Tensor) -> None:
        pass


def _mask(
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    **_: Any,
) -> Mask:
    """It tries the model's function on a few rows, around the edges of any window."""

    def kind() -> bool | None:
        span = local_size or 8
        queries = torch.tensor([0, 1, span - 1, span, span + 1, 2 * span + 3])[:, None]
        keys, zero = torch.arange(2 * span + 8), torch.tensor(0)
        seen = mask_function(zero, zero, queries, keys)
        causal = (keys <= queries) & (queries - keys < (local_size or len(keys)))
        return True if (seen == causal).all() else False if seen.all() else None

    is_causal = unobserved(kind)
    require(is_causal is not None, "its mask is neither causal nor a sliding window")
    return Mask(bool(is_causal), local_size, attention_mask is not None)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    tracing = _TRACING.get()
    stored, mask = tracing.stored.get(id(key)), attention_mask
    if stored is None or stored.values is not value:
        raise DeclinedError("its attention does not read keys and values as they are cached")
    if mask is None:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        mask = Mask(bool(is_causal), None, hides_padding=False)
    require(isinstance(mask, Mask), "it makes masks of its own")
    require(mask.is_causal != stored.is_source, "its tokens see later ones")
    require(not dropout, "it drops attention weights at random")
    unknown = sorted(name for name, x in options.items() if x is not None and name not in _NEEDLESS)
    require(tracing.follows_sdpa or not unknown, f"its attention takes {', '.join(unknown)}")

    layer = tracing.place(stored, mask.window)
    tracing.hides_source_padding |= stored.is_source and mask.hides_padding
    tracing.has_bias |= position_bias is not None
    if position_bias is not None:
        require(position_bias.shape[-1] == key.shape[2], "its bias has no column for each key")
    # A later layer may read an earlier one's keys, and then has none to append.
    new = (None, None) if stored.is_source else tracing.unwritten.pop(stored.layer, (None, None))
    out = CACHED_ATTENTION_OP(
        query,
        *new,
        tracing.source_runs if stored.is_source else tracing.runs,
        position_bias,
        None if tracing.follows_sdpa else s_aux,
        tracing.format.name,
        layer.heads,
        layer.layout.value_depth,
        *layer.place,
        query.shape[3] ** -0.5 if scaling is None else scaling,
        mask.is_causal,
        mask.window,
        softcap,
    )
    return out.transpose(1, 2), None


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
