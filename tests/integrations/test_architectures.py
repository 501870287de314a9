"""Tiny random models of many transformers architectures: quantize, run, save, load, compare."""

import inspect

import pytest
import torch
import transformers
from transformers import AutoConfig

import bitlathe as bl
from tiny_models import TOKENS, error, operators, same_state

ARCHITECTURES = {
    "AutoModelForCausalLM": """
        llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neox gptj gpt_bigcode
        opt bloom falcon mpt olmo2 starcoder2 cohere granite mamba
        mixtral qwen2_moe qwen3_moe olmoe gpt_oss granitemoe llama4_text
    """,
    "AutoModelForMaskedLM": """
        bert roberta distilbert albert electra deberta-v2 mpnet modernbert funnel
    """,
    "AutoModelForSeq2SeqLM": "t5 bart marian m2m_100",
    "AutoModelForSpeechSeq2Seq": "whisper",
    "AutoModel": "vit deit dinov2 clip siglip",
}

# Each setting under the names that architectures give it.
SIZES = {
    64: "hidden_size d_model n_embd dim embedding_size projection_dim pooler_hidden_size",
    96: """intermediate_size intermediate_size_mlp ffn_dim d_ff d_inner hidden_dim encoder_ffn_dim
        decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size""",
    (1,): "block_sizes block_repeats",
    1: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers
        num_decoder_layers bos_token_id decoder_start_token_id""",
    4: """num_attention_heads num_heads n_head n_heads num_key_value_heads encoder_attention_heads
        decoder_attention_heads num_experts num_local_experts n_routed_experts""",
    16: "head_dim d_head d_kv rotary_dim patch_size max_source_positions num_mel_bins",
    128: "vocab_size decoder_vocab_size max_position_embeddings n_positions max_target_positions",
    32: "image_size",
    2: "num_experts_per_tok eos_token_id",
    0: "pad_token_id",
}


def tiny_settings(config):
    present = config.to_dict()
    settings = {
        name: list(size) if isinstance(size, tuple) else size
        for size, names in SIZES.items()
        for name in names.split()
        if name in present
    }
    parts = {name: getattr(config, name) for name in config.sub_configs}
    return settings | {name: tiny_settings(part) for name, part in parts.items() if part}


def tiny_model(loader, kind):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **tiny_settings(AutoConfig.for_model(kind)))
    return getattr(transformers, loader).from_config(config).eval()


def answer(model):
    torch.manual_seed(1)
    inputs = {
        "input_ids": TOKENS,
        "pixel_values": torch.randn(2, 3, 32, 32),
        "input_features": torch.randn(2, 16, 32),
    }
    accepted = inspect.signature(model.forward).parameters
    inputs = {name: value for name, value in inputs.items() if name in accepted}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = TOKENS
    with torch.no_grad():
        outputs = model(**inputs)
    names = ("logits", "last_hidden_state", "text_embeds")
    return next(outputs[name] for name in names if name in outputs)


@pytest.mark.filterwarnings("ignore:.*stayed float")
@pytest.mark.parametrize(
    ("loader", "kind"),
    [(loader, kind) for loader, kinds in ARCHITECTURES.items() for kind in kinds.split()],
)
def test_architecture(loader, kind, tmp_path):
    model = tiny_model(loader, kind)
    expected = answer(model)
    bl.quantize(model)
    assert not [row for row in bl.report(model) if row.reason and row.nbytes > 16384]
    assert 0 < error(answer(model), expected) < 0.06
    decoded = 1 if kind == "mamba" else 0  # it reshapes its convolution's filter itself
    assert operators(answer, model).count("dequantize") == decoded

    bl.save(model, tmp_path)
    loaded = bl.load(tmp_path)
    assert same_state(loaded, model)
    assert torch.equal(answer(loaded), answer(model))
