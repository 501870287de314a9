"""llama.cpp as a peer: a Llama-like transformers model, written as GGUF and quantized by it.

Both sides are fed token numbers, so the file carries no tokenizer.
"""

import ctypes
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitlathe.bench.peers import Unavailable
from bitlathe.integrations.extras import MissingExtra, require

_CONTEXT = 1280  # tokens
_FLOATS = ctypes.POINTER(ctypes.c_float)


class LlamaCpp:
    """One GGUF file, open with as many threads as torch has."""

    def __init__(self, path: Path) -> None:
        self.nbytes = path.stat().st_size
        self._api = api = _library()
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = _CONTEXT
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self._model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        self._context = self._model and api.llama_init_from_model(self._model, settings)
        if not self._context:
            raise Unavailable("llama.cpp cannot open this model")
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self._batch = api.llama_batch_init(_CONTEXT, 0, 1)
        self._position = 0

    def reset(self) -> None:
        """Forget the tokens fed so far."""
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)
        self._position = 0

    def feed(self, ids: list[int], *, every_position: bool = False) -> Tensor:
        """Continue with these tokens. Returns `[positions, vocabulary]` logits, or the last row."""
        if not 0 < len(ids) <= _CONTEXT - self._position:
            raise ValueError(f"llama.cpp is opened for 1 to {_CONTEXT} tokens")
        batch = self._batch
        batch.n_tokens = len(ids)
        for index, token in enumerate(ids):
            batch.token[index], batch.pos[index] = token, self._position + index
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
            batch.logits[index] = every_position or index == len(ids) - 1
        if status := self._api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama.cpp failed with status {status}")
        self._position += len(ids)
        shape = len(ids) if every_position else 1, self._vocabulary
        return torch.tensor(np.ctypeslib.as_array(self._api.llama_get_logits(self._context), shape))

    def close(self) -> None:
        self._api.llama_batch_free(self._batch)
        self._api.llama_free(self._context)
        self._api.llama_model_free(self._model)


def generation_rates(peer: LlamaCpp, ids: Tensor, tokens: int) -> tuple[float, float]:
    """Tokens per second while it reads `ids`, and then while it writes greedily."""
    peer.reset()
    started = perf_counter()
    logits, read = peer.feed(ids[0].tolist()), perf_counter()
    for _ in range(tokens - 1):
        logits = peer.feed([int(logits.numpy().argmax())])
    return ids.numel() / (read - started), (tokens - 1) / (perf_counter() - read)


@contextmanager
def opened(
    model: Any, *formats: str, calibration: Sequence[Mapping[str, Tensor]] = ()
) -> Iterator[dict[str, LlamaCpp]]:
    """The float `model` in each of llama.cpp's formats, such as "Q4_0". Raises `Unavailable`.

    With `calibration` batches, its quantizer gets an importance matrix.
    """
    api, peers = _library(), {}
    with TemporaryDirectory() as folder:
        source = Path(folder, "float.gguf")
        write_gguf(model, source)
        importance = _importance(model, calibration)
        entries = (api.llama_model_imatrix_data * (len(importance) + 1))(  # an empty one ends them
            *((name, ctypes.cast(x.data_ptr(), _FLOATS), len(x)) for name, x in importance.items())
        )
        try:
            for name in formats:
                path, settings = (
                    Path(folder, f"{name}.gguf"),
                    api.llama_model_quantize_default_params(),
                )
                settings.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{name}")
                settings.nthread = torch.get_num_threads()
                settings.imatrix = entries if importance else None
                if api.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
                    raise Unavailable(f"llama.cpp cannot quantize this model to {name}")
                peers[name] = LlamaCpp(path)
            yield peers
        finally:
            for peer in peers.values():
                peer.close()


def _importance(model: Any, batches: Sequence[Mapping[str, Tensor]]) -> dict[bytes, Tensor]:
    """The mean square of each input of the blocks' matrices, as llama.cpp's own tool gathers it."""
    names, squares = _names(model), defaultdict[bytes, list[Tensor]](list)

    def record(name: bytes, _: object, inputs: tuple[Tensor]) -> None:
        squares[name].append(inputs[0].flatten(0, -2).float().square().mean(0))

    with ExitStack() as stack, torch.no_grad():
        for path, layer in model.model.named_modules(prefix="model"):
            if isinstance(layer, torch.nn.Linear):
                name = f"{names.get_name(path)}.weight".encode()
                stack.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        for batch in batches:
            model.model(**batch)
    return {name: torch.stack(means).mean(0) for name, means in squares.items()}


def _names(model: Any) -> Any:
    gguf = _require("gguf")
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)


def write_gguf(model: Any, path: Path) -> None:
    gguf, config = _require("gguf"), model.config
    rope = getattr(config, "rope_parameters", None) or {}
    if config.model_type not in ("llama", "mistral") or rope.get("rope_type") != "default":
        raise Unavailable("only Llama-like models with plain rotary positions are converted")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = _names(model)
    for key, weight in model.named_parameters():  # a tied head appears once, as llama.cpp wants
        values = weight.detach().float()
        if ".q_proj." in key or ".k_proj." in key:  # it rotates neighbours, not a head's two halves
            values = (
                values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _require(package: str) -> Any:
    try:
        return require(package, "bench")
    except MissingExtra as error:
        raise Unavailable(str(error)) from error


_discard_log = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(
    lambda *_: None
)


@cache
def _library() -> Any:
    api = _require("llama_cpp")
    api.llama_log_set(_discard_log, None)
    api.llama_backend_init()
    return api
