"""The config of transformers that a GGUF file's metadata describes.

transformers' own reading of it leaves out settings that change a model's answers, such as rotary
scaling and Qwen3's head size. So each architecture is listed here with all of its settings.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitlathe.integrations.importers.gguf.blocks import FLOAT_TYPES
from bitlathe.integrations.importers.gguf.container import Container
from bitlathe.models.checkpoints.folders import require_plausible

Config = dict[str, Any]

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_REQUIRED = object()


class _Metadata:
    """Of one architecture, whose name its keys start with."""

    def __init__(self, container: Container, name: str) -> None:
        self.tensors, self._container, self._name = container.tensors, container, name

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self._container.metadata.get(f"{self._name}.{key}", default)
        if value is _REQUIRED or isinstance(value, range):  # a list has a value for each layer
            raise ValueError(f"{self._container.path} has no single value for {self._name}.{key}")
        return value

    def size(self, key: str, default: Any = _REQUIRED) -> int:
        """One that some tensor must have room for. A model is built before they are compared."""
        value, longest = self(key, default), max(max(t.shape) for t in self.tensors.values())
        if type(value) is not int or not 0 < value <= longest:
            raise ValueError(f"{self._container.path} is damaged: its {key} is {value!r}")
        return value

    def floats(self, name: str) -> Tensor:
        tensor = self.tensors[name]
        return tensor.bytes().clone().view(FLOAT_TYPES[tensor.type]).float()


def _decoder(read: _Metadata) -> Config:
    """What Llama's relatives share."""
    width, heads = read.size("embedding_length"), read.size("attention.head_count")
    head = read.size("attention.key_length", width // heads)
    if read("rope.dimension_count", head) != head:
        head = read.size("attention.key_length", read("rope.dimension_count"))
    return {
        "hidden_size": width,
        "intermediate_size": read.size("feed_forward_length"),
        "num_hidden_layers": read("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": read.size("attention.head_count_kv", heads),
        "head_dim": head,
        "max_position_embeddings": read("context_length"),
        "rms_norm_eps": read("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(read, head),
    }


def _rope(read: _Metadata, head: int) -> Config:
    rope = {"rope_type": "default", "rope_theta": read("rope.freq_base", 10000.0)}
    if (rotated := read.size("rope.dimension_count", head)) != head:
        rope["partial_rotary_factor"] = rotated / head
    original = read("rope.scaling.original_context_length", read("context_length"))
    factor = read("rope.scaling.factor", read("rope.scale_linear", 1.0))
    kind = read("rope.scaling.type", "linear")
    if ROPE_TENSORS[0] in read.tensors:
        return rope | _llama3(read.floats(ROPE_TENSORS[0]), rope["rope_theta"], original)
    if ROPE_TENSORS[1] in read.tensors:
        long, short = (read.floats(name).tolist() for name in ROPE_TENSORS[1:])
        return rope | _by_frequency(long, short, original, read("rope.scaling.attn_factor", 1.0))
    if kind == "none" or factor in (0, 1):
        return rope
    if kind not in ("linear", "yarn"):
        raise ValueError(f"bitlathe does not read GGUF's rotary scaling {kind!r}")
    longer = {"original_max_position_embeddings": original} if kind == "yarn" else {}
    return rope | {"rope_type": kind, "factor": factor, **longer}


def _llama3(divisors: Tensor, theta: float, context: int) -> Config:
    """The file has what each frequency is divided by. Llama 3's rule gives those, as a rule."""
    factor, low, high, original = float(divisors.max()), 1.0, 4.0, 8192
    turns = original / (2 * math.pi) * theta ** -(torch.arange(len(divisors)) / len(divisors))
    unscaled = ((turns - low) / (high - low)).clamp(0, 1)
    if not torch.allclose(divisors, 1 / ((1 - unscaled) / factor + unscaled), rtol=1e-4):
        return _by_frequency(divisors.tolist(), divisors.tolist(), context, 1.0)
    limits = {"low_freq_factor": low, "high_freq_factor": high}
    return {
        "rope_type": "llama3",
        "factor": factor,
        "original_max_position_embeddings": original,
        **limits,
    }


def _by_frequency(long: list[float], short: list[float], original: int, gain: float) -> Config:
    factors = {"long_factor": long, "short_factor": short, "factor": 1.0, "attention_factor": gain}
    return {"rope_type": "longrope", "original_max_position_embeddings": original, **factors}


def _llama(read: _Metadata) -> Config:
    if read("expert_count", 0):
        return {"model_type": "mixtral", **_decoder(read), **_routing(read, "num_local_experts")}
    biases = {"attention_bias": "attn_q", "mlp_bias": "ffn_up"}
    present = {name: f"blk.0.{layer}.bias" in read.tensors for name, layer in biases.items()}
    return _decoder(read) | present


def _routing(read: _Metadata, count: str) -> Config:
    return {count: read.size("expert_count"), "num_experts_per_tok": read("expert_used_count")}


def _qwen_moe(read: _Metadata) -> Config:
    width = read.tensors["blk.0.ffn_up_exps.weight"].shape[-2]
    config = _decoder(read) | _routing(read, "num_experts") | {"moe_intermediate_size": width}
    if shared := read.tensors.get("blk.0.ffn_up_shexp.weight"):  # only Qwen2 has one
        return config | {"shared_expert_intermediate_size": shared.shape[0]}
    return config | {"norm_topk_prob": True}


def _phi3(read: _Metadata) -> Config:
    config = _decoder(read) | {"sliding_window": read("attention.sliding_window", 0) or None}
    original = read("rope.scaling.original_context_length", read("context_length"))
    return config | {"original_max_position_embeddings": original}


def _gemma(read: _Metadata, layers_of_27b: int) -> Config:
    """Files do not say by what the queries are scaled, which differs in the largest model."""
    config = _decoder(read)
    is_largest = config["num_hidden_layers"] == layers_of_27b
    share = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "query_pre_attn_scalar": share if is_largest else config["head_dim"],
        "sliding_window": read("attention.sliding_window", 4096),
        "attn_logit_softcapping": read("attn_logit_softcapping", None),
        "final_logit_softcapping": read("final_logit_softcapping", None),
    }


def _gemma3(read: _Metadata) -> Config:
    config = _gemma(read, layers_of_27b=62)
    near = {"rope_type": "default", "rope_theta": read("rope.freq_base_swa", 10000.0)}
    ropes = {"full_attention": config["rope_parameters"], "sliding_attention": near}
    return config | {"rope_parameters": ropes}


def _gpt2(read: _Metadata) -> Config:
    return {
        "n_embd": read.size("embedding_length"),
        "n_inner": read.size("feed_forward_length"),
        "n_layer": read("block_count"),
        "n_head": read.size("attention.head_count"),
        "n_positions": read.size("context_length"),
        "layer_norm_epsilon": read("attention.layer_norm_epsilon"),
    }


class Architecture(NamedTuple):
    model_type: str
    settings: Callable[[_Metadata], Config]
    pairs_rotary: bool = False  # it rotates a head's neighbouring rows, and not its two halves
    norms_plus_one: bool = False  # transformers adds the 1 as it runs


ARCHITECTURES = {
    "llama": Architecture("llama", _llama, pairs_rotary=True),  # Mistral and Mixtral too
    "qwen2": Architecture("qwen2", _decoder),
    "qwen3": Architecture("qwen3", _decoder),
    "qwen2moe": Architecture("qwen2_moe", _qwen_moe),
    "qwen3moe": Architecture("qwen3_moe", _qwen_moe),
    "phi3": Architecture("phi3", _phi3),
    "gemma": Architecture("gemma", _decoder, norms_plus_one=True),
    "gemma2": Architecture("gemma2", lambda read: _gemma(read, 46), norms_plus_one=True),
    "gemma3": Architecture("gemma3_text", _gemma3, norms_plus_one=True),
    "gpt2": Architecture("gpt2", _gpt2),
}


def architecture_of(container: Container) -> str:
    name = container.metadata.get("general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise ValueError(
            f"{container.path} has the architecture {name!r}; bitlathe reads GGUF files of "
            f"{', '.join(ARCHITECTURES)}"
        )
    return name


def config_of(container: Container) -> Config:
    """The arguments of `AutoConfig.for_model`."""
    name, metadata = architecture_of(container), container.metadata
    try:
        config = {
            "model_type": ARCHITECTURES[name].model_type,
            "vocab_size": container.tensors["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in container.tensors,
            "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
            "eos_token_id": metadata.get("tokenizer.ggml.eos_token_id"),
            "pad_token_id": None,  # a config's default may lie outside this vocabulary
            **ARCHITECTURES[name].settings(_Metadata(container, name)),
        }
    except KeyError as error:
        raise ValueError(f"{container.path} is missing {error.args[0]}") from error
    except (ArithmeticError, IndexError, TypeError) as error:
        raise ValueError(f"the metadata of {container.path} is damaged: {error!r}") from error
    require_plausible(config)
    return config
