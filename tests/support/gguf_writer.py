"""A transformers model as GGUF, written by the `gguf` package as llama.cpp's converter would."""

import json

import gguf
import numpy as np
import torch

Type = gguf.GGMLQuantizationType

# Types that the package can only decode get random bytes, with sane floats at these offsets.
_FLOATS_AT = {
    **{"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)},
    **{"IQ4_NL": (0,), "IQ4_XS": (0,), "IQ2_XXS": (0,)},
}
_NAMES = {"mixtral": "llama", "gemma3_text": "gemma3"}


def encoded(values, type):
    if type not in _FLOATS_AT:
        return gguf.quantize(values, Type[type])
    weights, size = gguf.GGML_QUANT_SIZES[Type[type]]
    blocks = torch.randint(256, (values.size // weights, size), dtype=torch.uint8).numpy()
    for at in _FLOATS_AT[type]:
        blocks[:, at : at + 2] = (torch.rand(len(blocks), 1) * 2e-4).half().numpy().view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def write_gguf(model, path, type="F32", *, tokenizer=None, more=lambda writer: None, **options):
    """Matrices get `type`. The model is given the values that the package decodes from the file."""
    config = model.config
    name = _NAMES.get(config.model_type, config.model_type.replace("_", ""))
    writer = gguf.GGUFWriter(path, name, **options)
    _add_metadata(writer, config)
    if tokenizer is None:
        writer.add_tokenizer_model("none")
    else:
        _add_tokenizer(writer, tokenizer)
    more(writer)
    for tensor, values, shift in _tensors(model, name):
        own = (
            type
            if values.dim() > 1 and values.shape[-2] > 8 and "gate_inp" not in tensor
            else "F32"
        )
        if name == "llama" and (".attn_q." in tensor or ".attn_k." in tensor):
            values = values.unflatten(
                0, (-1, 2, config.hidden_size // config.num_attention_heads // 2)
            ).transpose(1, 2)
            data = encoded(values.flatten(0, 2).numpy(), own)
        else:
            data = encoded((values + shift).contiguous().numpy(), own)
        writer.add_tensor(tensor, data.copy(), raw_dtype=Type[own])
        values.copy_(torch.tensor(gguf.dequantize(data, Type[own])).view(values.shape) - shift)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _tensors(model, architecture):
    """Each one's name, a view of its values as the file has them, and what is added to them."""
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    for key, weight in model.named_parameters():
        values = weight.detach()
        if ".experts." in key:
            matrices = key.rpartition(".")[2].split("_")[:-1]
            for matrix, part in zip(matrices, values.chunk(len(matrices), dim=1), strict=True):
                yield f"blk.{key.split('.')[2]}.ffn_{matrix}_exps.weight", part, 0
            continue
        name = names.get_name(key, (".weight", ".bias"))
        values = values.T if ".c_" in key and values.dim() == 2 else values
        values = values[0] if "gate_inp_shexp" in name else values
        yield name, values, int("gemma" in architecture and "norm" in name)


def _add_metadata(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_vocab_size(config.vocab_size)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    optional = {
        "original_max_position_embeddings": writer.add_rope_scaling_orig_ctx_len,
        "sliding_window": writer.add_sliding_window,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
        "num_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "shared_expert_intermediate_size": writer.add_expert_shared_feed_forward_length,
    }
    for name, add in optional.items():
        if value := rope.get(name) or getattr(config, name, None):
            add(value)


def _add_tokenizer(writer, tokenizer):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    special = set(tokenizer.all_special_tokens)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in special else 1 for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)
