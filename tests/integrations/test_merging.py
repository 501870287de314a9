"""`bl.merge_adapters`, and what PEFT trains beside a quantized base."""

import copy
import warnings

import peft
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

import bitlathe as bl
from bitlathe.jit import host
from tiny_models import TOKENS, causal_model, error, formats, mlp, same_state

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
EXACT = {"matmul": "dequantize"}  # so that both sides do the same arithmetic
INT4 = bl.Scheme("int4", **EXACT)


@pytest.fixture(autouse=True)
def _compile_nothing():
    with bl.limit_isa("reference"), torch.no_grad():
        yield


def trained(model, size=0.05):
    """As if it were: every parameter of PEFT's has moved."""
    for name, parameter in model.named_parameters():
        if "lora_" in name or "modules_to_save" in name:
            parameter.add_(size * torch.randn_like(parameter))
    return model.eval()


def adapted(base, targets, **options):
    config = LoraConfig(r=4, lora_alpha=6, target_modules=targets, **options)
    return trained(get_peft_model(base, config))


def assert_kept(merged, expected, unadapted, within=0.005):
    """The adapters' effect is large, and all but a little of it is there."""
    assert error(unadapted, expected) > 6 * within
    assert error(merged, expected) < within


def network():
    layers = nn.Embedding(20, 64), nn.Conv2d(2, 32, (3, 2), 2, 1), nn.Flatten(2), nn.Linear(99, 32)
    return nn.Sequential(*layers).eval()


@pytest.mark.filterwarnings("error:quantized weights stay")
@pytest.mark.parametrize(
    "scheme", [bl.Scheme(**EXACT), INT4, bl.Scheme("nf4", svd_rank=3, hadamard=True, **EXACT)]
)
@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"use_dora": True}], ids=str)
def test_embeddings_convolutions_and_linear_layers(scheme, options, tmp_path):
    base = bl.quantize(network(), scheme)
    unadapted, numbers = base(TOKENS[None]), formats(base)
    model = adapted(base, ["0", "1", "3"], **options)
    expected = model(TOKENS[None])
    merged = bl.merge_adapters(model)
    assert merged is base and formats(merged) == numbers
    # DoRA's magnitudes go into scales and offsets of bfloat16, which are rounded again.
    assert_kept(
        merged(TOKENS[None]), expected, unadapted, 0.015 if "use_dora" in options else 0.005
    )
    bl.save(merged, tmp_path)
    assert same_state(bl.load(tmp_path, model=network()), merged)


def test_merged_weights_run_on_generated_kernels():
    model = adapted(bl.quantize(network(), "int4"), ["0", "1", "3"], use_dora=True)
    expected, outputs = model(TOKENS[None]), []
    merged = bl.merge_adapters(model)
    with bl.limit_isa(host.best_target().name):
        choices = bl.explain(lambda: outputs.append(merged(TOKENS[None])))
    assert "reference" not in {choice.target for choice in choices}
    assert error(outputs[0], expected) < 0.02


def test_several_adapters_with_biases_on_quantized_and_float_layers():
    base, x = bl.quantize(mlp(), INT4, layers={"3": None}), torch.randn(5, 64)
    unadapted, model = base(x), adapted(base, ["0", "3"], lora_bias=True)
    model.add_adapter("dora", LoraConfig(r=70, target_modules=["0", "3"], use_dora=True))
    model.add_adapter("idle", LoraConfig(r=2, target_modules=["0"]))
    model.base_model.set_adapter(["default", "dora"])
    base[0].set_scale("default", 0.5)
    expected = trained(model)(x)
    assert_kept(bl.merge_adapters(model)(x), expected, unadapted)
    assert formats(base) == {"0": "int4", "3": "float32"}
    assert "rank 64" in bl.report(base)[0].format


def t5():
    sizes = {"d_model": 64, "d_ff": 64, "num_layers": 1, "num_heads": 1, "vocab_size": 128}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()


def tied_llama():
    return causal_model(tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("make", "targets", "options", "tied"),
    [
        (lambda: causal_model("gpt2"), "all-linear", {}, True),
        (tied_llama, ["embed_tokens", "v_proj"], {}, False),
        (tied_llama, ["embed_tokens"], {"ensure_weight_tying": True}, True),
        (tied_llama, ["v_proj"], {"modules_to_save": ["lm_head", "norm"]}, False),
        (t5, ["lm_head", "v"], {}, False),
    ],
)
def test_a_merged_language_model_saves_and_loads(make, targets, options, tied, tmp_path):
    def logits(model):
        inputs = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
        return model(TOKENS, **inputs).logits

    base = bl.quantize(make(), INT4)
    unadapted, model = logits(base), adapted(base, targets, **options)
    expected = logits(model)
    merged = bl.merge_adapters(model)
    assert_kept(logits(merged), expected, unadapted)
    bl.save(merged, tmp_path)
    loaded = bl.load(tmp_path)
    assert type(loaded) is type(base) and torch.equal(logits(loaded), logits(merged))
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == tied


@pytest.mark.parametrize("is_deleted", [True, False])
def test_a_model_saves_after_transformers_has_loaded_an_adapter(is_deleted, tmp_path):
    adapted(causal_model(), ["v_proj"]).save_pretrained(tmp_path / "adapter")
    model = bl.quantize(causal_model(), INT4)
    model.load_adapter(tmp_path / "adapter")
    if is_deleted:
        model.delete_adapter("default")
        with pytest.raises(ValueError, match="merge_adapters"):
            bl.save(model, tmp_path / "model")
    bl.merge_adapters(model).save_pretrained(tmp_path / "model")
    assert torch.equal(bl.load(tmp_path / "model")(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("quantized_first", [True, False])
def test_what_peft_adds_is_trainable(quantized_first):
    config = LoraConfig(r=16, target_modules=["1"], modules_to_save=["3"])
    with warnings.catch_warnings(action="error"), torch.enable_grad():
        if quantized_first:
            model = get_peft_model(bl.quantize(network()), config)
        else:
            model = bl.quantize(get_peft_model(network(), config))
        model(TOKENS[None]).sum().backward()
    learning = [name.split(".", 2)[2] for name, p in model.named_parameters() if p.grad is not None]
    assert learning == [
        *(f"1.lora_{factor}.default.weight" for factor in "AB"),
        *(f"3.modules_to_save.default.{name}" for name in ("weight", "bias")),
    ]


def spoilt(model):
    model.base_model.model[3].lora_B["default"].weight[0, 0] = torch.nan
    return model


def disabled(model):
    model.base_model.disable_adapter_layers()
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda base: base, "has no adapters"),
        (lambda base: spoilt(adapted(base, ["0", "3"])), "cannot merge 3: .*NaN"),
        (lambda base: disabled(adapted(base, ["0"])), "disabled"),
        (lambda base: get_peft_model(base, peft.LoHaConfig(target_modules=["0"])), "only LoRA"),
    ],
)
def test_a_refusal_changes_nothing(make, cause):
    model = make(bl.quantize(mlp()))
    before = {name: id(value) for name, value in model.named_parameters()}
    with pytest.raises(ValueError, match=cause):
        bl.merge_adapters(model)
    assert {name: id(value) for name, value in model.named_parameters()} == before


def test_prompt_tuning_is_refused():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="adds tokens"):
        bl.merge_adapters(get_peft_model(bl.quantize(causal_model()), config))


def test_a_pipeline_refuses_fusing_unchanged_and_merges():
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        layers_per_block=1,
        cross_attention_dim=32,
    )
    absent = "vae text_encoder tokenizer scheduler safety_checker feature_extractor"
    pipeline = diffusers.StableDiffusionPipeline(
        unet=unet.eval(), requires_safety_checker=False, **dict.fromkeys(absent.split())
    )
    inputs = torch.randn(1, 4, 4, 4), 5, torch.randn(1, 3, 32)
    unadapted = bl.quantize(pipeline, INT4).unet(*inputs).sample
    unet.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_v", "conv1"]), "style")
    trained(unet, 0.2).set_adapters("style", 0.7)
    expected = unet(*inputs).sample
    for owner in (pipeline, unet):
        with pytest.raises(RuntimeError, match="merge_adapters"):
            owner.fuse_lora(lora_scale=0.5)
        assert torch.equal(unet(*inputs).sample, expected)
    assert bl.merge_adapters(pipeline) is pipeline
    assert_kept(unet(*inputs).sample, expected, unadapted)
    assert pipeline.get_list_adapters() == {}


@pytest.mark.parametrize(
    ("change", "scheme", "is_lost"),
    [(0, "int4", False), (0.03, "int4", True), (0.03, "int8", False), (1, "int4", False)],
)
def test_rounding_a_small_change_away_gives_a_warning(change, scheme, is_lost):
    model = copy.deepcopy(bl.dequantize(bl.quantize(mlp(), "int4")))
    model[3].weight.add_(change * model[3].weight.std() * torch.randn(32, 96))
    with warnings.catch_warnings(record=True, action="always") as caught:
        bl.quantize(model, scheme)
    starts = [str(warning.message)[:24] for warning in caught]
    assert starts == ["3 changed by less than a"] * is_lost
