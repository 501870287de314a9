"""Which models and calls our loop serves. Each matches eager, whichever loop runs it."""

import copy
import sys

import peft
import pytest
import torch
import transformers

import bitlathe as bl
from bitlathe import compat
from bitlathe.compat import transformers as private
from support import THOROUGH
from support.generation import explained, native, same_caches, same_generation, twins
from support.plans import thorough
from support.tiny_llama import byte_tokenizer
from support.tiny_whisper import whisper_model
from tiny_models import TOKENS, causal_model, error

PADDED = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
WINDOWS = {"num_hidden_layers": 2, "sliding_window": 20, "head_dim": 16, "initializer_range": 0.08}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
SEQ2SEQ = {"vocab_size": 128, "d_model": 64, "pad_token_id": 0, "decoder_start_token_id": 1}
LAYERS = {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}


def slow(*values):
    return pytest.param(*values, marks=thorough, id=values[0])


def seq2seq(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SEQ2SEQ | options)
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param("gemma2", WINDOWS | {"attn_logit_softcapping": 0.05}, id="gemma2"),
        slow("gpt_oss", WINDOWS | EXPERTS),
        slow("mistral", WINDOWS),
        slow("gemma3_text", WINDOWS | {"layer_types": ["sliding_attention", "full_attention"]}),
        slow("mixtral", EXPERTS),
        *(slow(kind, {}) for kind in ("qwen2", "qwen3", "phi", "phi3", "gpt_neox", "olmo2")),
        slow("opt", {"ffn_dim": 96, "word_embed_proj_dim": 64}),
    ],
)
def test_decoders_with_windows_caps_sinks_and_experts(kind, options):
    models = twins(causal_model(kind, **options))
    ids = torch.randint(3, 128, (2, 90))
    mask = torch.ones_like(ids)
    mask[0, :80] = 0
    same_generation(models, ids, attention_mask=mask, min_new_tokens=8)
    first = same_generation(models, ids[1:], tokens=45, min_new_tokens=45)
    same_caches(*(output.cache for output in first))
    ids = torch.cat([first[0].sequences, TOKENS[:1]], 1)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 4}
    ours, _ = native(models[0], ids, cache=first[0].cache, **options)
    assert torch.equal(ours, models[1].generate(ids, cache=first[1].cache, **options))
    same_caches(*(output.cache for output in first))


def test_a_context_past_a_table_of_positions_is_refused():
    models = twins(causal_model("gpt2", n_positions=12))
    same_generation(models, TOKENS[:1], tokens=7, min_new_tokens=7)
    with pytest.raises(ValueError, match="reached 13 tokens, and the model's context holds 12"):
        models[0].generate(TOKENS[:1], min_new_tokens=9, max_new_tokens=9)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param("t5", {"d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}, id="t5"),
        slow("bart", LAYERS | {"init_std": 0.1}),
        slow("marian", LAYERS | {"decoder_vocab_size": 128, "init_std": 0.1}),
    ],
)
def test_encoder_decoders(kind, options):
    models, mask = twins(seq2seq(kind, **options)), PADDED.flip(1)
    same_generation(models, TOKENS, attention_mask=mask, do_sample=True, top_k=0)
    same_generation(models, TOKENS, attention_mask=mask, num_beams=3)
    with torch.no_grad():
        encoded = models[1].get_encoder()(TOKENS)
    native(models[0], encoder_outputs=encoded, num_beams=2, max_new_tokens=2)
    assert len(encoded[0]) == len(TOKENS)
    outputs = same_generation(models, TOKENS[:1], 20, decoder_input_ids=TOKENS[1:])
    same_caches(*(output.cache for output in outputs))


@thorough
@pytest.mark.filterwarnings("ignore:.*stayed float")
def test_whisper():
    model = whisper_model(64, 35, num_mel_bins=8, begin_suppress_tokens=[7], init_std=0.1)
    models, sound = twins(model), torch.randn(2, 8, 70)
    same_caches(*(output.cache for output in same_generation(models, sound)))
    same_generation(models, sound, num_beams=3)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_cache": False}, "no cache"),
        ({"attention_mask": PADDED.flip(1)}, "padded on the right"),
        ({"position_ids": 2 * torch.arange(6)[None]}, "skips positions"),
        ({"output_hidden_states": True}, "output_hidden_states is set"),
        ({"cache_implementation": "static"}, "a static cache"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_calls_that_transformers_serves(models, options, reason, monkeypatch):
    if not THOROUGH:  # tracing its steps takes seconds
        monkeypatch.setattr(models[0], "_compiled_call_impl", None)
    same_generation(models, TOKENS, 3, declined=reason, **options)


DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
LONG = {"rope_type": "longrope", "original_max_position_embeddings": 10, "rope_theta": 1e4}
LONG |= {"factor": 4.0, "short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}


@pytest.mark.filterwarnings("ignore:.*stayed float")
@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        slow("lfm2", HYBRID, "its cache has a"),
        slow("mamba", {}, "cache|attention"),
        slow("bloom", {}, "its attention is"),
    ],
)
def test_models_that_transformers_serves(kind, options, reason):
    same_generation(twins(causal_model(kind, **options)), TOKENS, declined=reason)


@pytest.mark.parametrize("rope", [DYNAMIC, pytest.param(LONG, marks=thorough)], ids=str)
def test_rotary_positions_are_served_until_they_change(rope, monkeypatch):
    context = 10 if rope is DYNAMIC else 40
    models = twins(causal_model(rope_parameters=rope.copy(), max_position_embeddings=context))
    monkeypatch.setattr(models[0], "_compiled_call_impl", None)  # tracing its steps takes seconds
    same_generation(models, TOKENS, 4)
    same_generation(models, TOKENS, 8, declined="change past 10 tokens")
    same_generation(models, TOKENS, 4, declined="change" if rope is DYNAMIC else None)
    same_generation(models, TOKENS, 4)


@pytest.mark.filterwarnings("ignore:.*stayed float")
@pytest.mark.parametrize("kind", ["Llava", pytest.param("Gemma3", marks=thorough)])
def test_our_loop_goes_on_after_a_picture(kind):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes["num_attention_heads"] = 4
    text = {"vocab_size": 128, "num_key_value_heads": 2, "head_dim": 16, **sizes}
    vision = {"image_size": 8, "patch_size": 4, **sizes}
    ids = torch.tensor([[5, 100, 100, 100, 100, 6, 7], [0, 100, 100, 100, 100, 9, 8]])
    inputs = {"pixel_values": torch.randn(2, 3, 8, 8), "attention_mask": (ids > 0).long()}
    own = {"image_token_index": 100}
    if kind == "Gemma3":
        own["mm_tokens_per_image"], inputs["token_type_ids"] = 4, (ids == 100).long()
    config = getattr(transformers, f"{kind}Config")(text_config=text, vision_config=vision, **own)
    models = twins(getattr(transformers, f"{kind}ForConditionalGeneration")(config).eval())
    same_generation(models, ids, **inputs)
    same_generation(models, ids, num_beams=2, **inputs)


@thorough
def test_adapters_and_pipelines_reach_our_loop():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, r=2)
    eager = peft.get_peft_model(twins(causal_model(vocab_size=257))[1], config).eval()
    model = bl.compile(copy.deepcopy(eager), cache="float32")
    same_generation((model, eager), TOKENS)
    writer = transformers.pipeline("text-generation", model, tokenizer=byte_tokenizer())
    assert bl.explain(writer, "Hello", max_new_tokens=3)[-1].kernel == "generate.native"


@thorough
def test_guidance_calls_the_model_with_a_cache_of_its_own(models):
    same_generation(models, TOKENS[:1], guidance_scale=1.5, negative_prompt_ids=TOKENS[1:])


@thorough
@pytest.mark.filterwarnings("ignore:.*stayed float")
def test_a_model_that_sees_pictures():
    text = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    text |= {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    text["rope_parameters"] = {
        "rope_type": "default",
        "mrope_section": [2, 3, 3],
        "rope_theta": 1e4,
    }
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen2VLConfig(
        text_config=text, vision_config=vision, image_token_id=100, vision_start_token_id=99
    )
    ids = torch.tensor([[5, 99, 100, 6, 7]])
    picture = {"pixel_values": torch.randn(4, 24), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    models = twins(transformers.Qwen2VLForConditionalGeneration(config).eval())
    same_generation(models, ids, declined=".", mm_token_type_ids=(ids == 100).int(), **picture)


@pytest.mark.parametrize(
    ("cache", "dtype", "bound"),
    [
        ("auto", torch.float32, 5e-4),
        pytest.param("int8", torch.float32, 2e-2, marks=thorough),
        pytest.param("float16", torch.float32, 1e-3, marks=thorough),
        pytest.param("auto", torch.bfloat16, 3e-2, marks=thorough),
    ],
)
def test_narrow_caches(cache, dtype, bound):
    models = twins(causal_model(initializer_range=0.08).to(dtype), cache)
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    ours, (choice,) = explained(models[0], TOKENS, **options)
    theirs = models[1].generate(TOKENS, **options)
    assert f"cache in {cache.replace('auto', 'int16')}" in choice.problem
    assert 0 < error(ours.logits[0], theirs.logits[0]) < bound
    assert ours.cache.layers[0].keys.dtype == dtype
    assert error(ours.cache.layers[0].keys, theirs.cache.layers[0].keys) < bound


@pytest.mark.parametrize(
    ("name", "value"), [("_IMPLEMENTATION", "_gone"), ("_TABLES", ("_gone", "_local_mapping"))]
)
def test_a_private_name_that_is_gone_costs_only_speed(name, value, monkeypatch):
    monkeypatch.setattr(private, name, value)
    compat.warn_of_missing.cache_clear()
    with pytest.warns(RuntimeWarning, match="transformers has no .*_gone") as warned:
        model, eager = twins(causal_model())
        monkeypatch.setattr(model, "_compiled_call_impl", None)
        ours, choices = explained(model, TOKENS, max_new_tokens=3)
    assert len(warned) == 1 and "generate.native" not in [choice.kernel for choice in choices]
    assert torch.equal(ours, eager.generate(TOKENS, max_new_tokens=3))


def test_helpers_that_are_gone_give_a_warning(monkeypatch):
    monkeypatch.delattr("transformers.cli.serving.utils.get_response_template")
    monkeypatch.delattr("transformers.pytorch_utils.is_torchdynamo_compiling")
    compat.warn_of_missing.cache_clear()
    tokenizer = byte_tokenizer()
    tokenizer.response_template = {"fields": {}}
    with pytest.warns(RuntimeWarning, match="get_response_template"):
        assert private.response_template(tokenizer, None) is tokenizer.response_template
    with pytest.warns(RuntimeWarning, match="is_torchdynamo_compiling"):
        private.keep_fake_tensors_out_of_caches.__wrapped__()


def test_so_does_an_interface_that_cannot_be_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitlathe.integrations.generation.generate", None)
    with pytest.warns(RuntimeWarning, match="transformers' own loop"):
        assert "generate" not in vars(bl.compile(causal_model()))


def test_our_loop_needs_none_of_transformers_decoding_methods(models, monkeypatch):
    expected = models[1].generate(TOKENS, max_new_tokens=3, num_beams=2)
    for name in ("_beam_search", "_assisted_decoding", "_prefill"):
        monkeypatch.delattr(transformers.GenerationMixin, name)
    assert torch.equal(native(models[0], TOKENS, max_new_tokens=3, num_beams=2)[0], expected)


def test_generated_code_may_be_off(models):
    with bl.limit_isa("reference"):
        _, (choice,) = explained(models[0], TOKENS[:, :1], max_new_tokens=1)
    assert choice.rejected == {"generate.native": "generated code is off"}
