"""`bl.compare`, and strings in place of batches."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import bitlathe as bl
from bitlathe.bench import comparison, timing
from support.tiny_llama import SIZES, byte_tokenizer, tiny_llama

TEXTS = ["the caf\u00e9 is open. " * 5, "closed"]


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(comparison, "_SECONDS", 0)
    monkeypatch.setattr(timing, "_SHORTEST_SAMPLE", 1e-9)
    monkeypatch.setattr(timing, "FEWEST_ROUNDS", 1)
    torch.manual_seed(0)
    with bl.limit_isa("reference"):
        yield


def network(**last):
    layers = {f"layer{i}": nn.Linear(32, 32) for i in range(3)} | {"drop": nn.Dropout()} | last
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model


def quantized(model, *args, **kwargs):
    return bl.quantize(copy.deepcopy(model), *args, **kwargs)


def test_the_error_is_over_all_batches_and_the_models_are_left_in_training_mode():
    model, x = network(), torch.randn(10, 32)
    twin = quantized(model)
    found = bl.compare(model, twin, [x[:3], (x[3:],)])
    assert model.drop.training
    expected, actual = model.eval()(x), twin.eval()(x)
    assert found.error == pytest.approx(((actual - expected).norm() / expected.norm()).item(), 1e-3)
    assert (found.kl, found.top1, found["warning"], found["blamed"]) == (None, None, None, [])
    assert found["quantized"]["bytes"] == bl.report(twin).nbytes
    assert json.loads(json.dumps(found)) == found
    assert "output error" in str(found)


@pytest.mark.parametrize(("last", "logits"), [("fc", None), ("last", True)])
def test_logits_are_judged_by_kl_and_top1(last, logits):
    model, x = network(**{last: nn.Linear(32, 20)}).eval(), 9 * torch.randn(50, 32)
    twin = quantized(model, "int4")
    found = bl.compare(model, twin, x, logits=logits)
    kl = F.kl_div(twin(x).log_softmax(1), model(x).softmax(1), reduction="batchmean")
    assert found.kl == pytest.approx(kl.item(), rel=1e-2)
    assert found.top1 == (twin(x).argmax(1) == model(x).argmax(1)).sum().item() / 50
    assert "KL" in str(found) and "error" not in str(found)


def test_a_single_logit_has_an_error_and_no_kl():
    model = network(fc=nn.Linear(32, 1))
    found = bl.compare(model, quantized(model), torch.randn(1, 32))
    assert found.kl is None and found.error > 0


def test_padding_is_not_counted():
    model, ids = tiny_llama(), torch.arange(20)[None]
    twin = quantized(model, "int4")
    padded = {"input_ids": F.pad(ids, (0, 9)), "attention_mask": F.pad(ids >= 0, (0, 9)).long()}
    plain, found = bl.compare(model, twin, ids), bl.compare(model, twin, padded)
    assert found["sample"] == "19 tokens of the given batches"
    assert found.kl == pytest.approx(plain.kl, rel=1e-2)
    assert found["float"]["perplexity"] == pytest.approx(model(ids, labels=ids).loss.exp().item())


def test_a_large_loss_names_the_layer_and_an_option_that_mends_it():
    blocks = [nn.Sequential(network().eval()) for _ in range(3)]
    model, x = nn.Sequential(*blocks), torch.randn(16, 32)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight)
    found = bl.compare(model, quantized(model, layers={"1.0.layer2": "int2"}), x)
    assert found["blamed"] == ["1.0.layer2"]
    assert "layers={'1.0.layer2': 'int8'} would remove about" in str(found).splitlines()[-1]
    assert "rounding the weights" in found["warning"]
    assert not any(layer._forward_hooks for layer in model.modules())


def test_a_loss_from_rounded_activations_suggests_a_wider_route():
    model, x = network(), torch.randn(16, 32)
    x[:, 7], model.layer0.weight.data[:, 7] = 200, 0
    coarse, fine = (bl.Scheme(matmul=route, hadamard=False) for route in ("int8", "int16"))
    found = bl.compare(model, quantized(model, coarse), x)
    assert found["blamed"] == ["layer0"]
    assert "matmul='int16'" in found["warning"]
    assert bl.compare(model, quantized(model, fine), x)["warning"] is None


def test_refusals():
    model, x = network(), torch.randn(2, 32)
    with pytest.raises(ValueError, match="works in place"):
        bl.compare(model, model, x)
    with pytest.raises(ValueError, match="different models"):
        bl.compare(model, network(fc=nn.Linear(32, 5)), x)
    with pytest.raises(ValueError, match="empty"):
        bl.compare(model, network(), [])
    with pytest.raises(TypeError, match="has no tokenizer"):
        bl.compare(model, network(), ["text"])
    with pytest.raises(TypeError, match="must be a torch.nn.Module"):
        bl.compare("gpt2", model, x)


def test_strings_go_through_the_tokenizer_beside_the_models_files(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    (tokenizer := byte_tokenizer()).save_pretrained(tmp_path)
    windows = [ids for text in TEXTS for ids in torch.tensor([tokenizer.encode(text)]).split(64, 1)]
    by_text, by_ids = (quantized(model, "int4", calibration=each) for each in (TEXTS, windows))
    assert torch.equal(by_text(windows[0]).logits, by_ids(windows[0]).logits)
    assert bl.compare(model, by_text, [TEXTS]).kl == bl.compare(model, by_text, windows).kl


def test_a_folder_without_a_tokenizer_refuses_strings(tmp_path):
    config = transformers.BertConfig(vocab_size=257, num_attention_heads=2, **SIZES)
    transformers.BertModel(config).save_pretrained(tmp_path)
    with pytest.raises(TypeError, match="has no tokenizer"):
        bl.quantize(transformers.AutoModel.from_pretrained(tmp_path), calibration=TEXTS)


def test_a_sentence_transformer_is_compared_by_its_embeddings(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    config = transformers.BertConfig(vocab_size=257, num_attention_heads=2, **SIZES)
    transformers.BertModel(config).save_pretrained(tmp_path)
    (tokenizer := byte_tokenizer()).pad_token = "<end>"
    tokenizer.save_pretrained(tmp_path)
    model = library.SentenceTransformer(str(tmp_path), device="cpu")
    twin = quantized(model, "int4", calibration=TEXTS)
    expected, actual = (each.encode(TEXTS, convert_to_tensor=True) for each in (model, twin))
    error = ((actual - expected).norm() / expected.norm()).item()
    assert bl.compare(model, twin, TEXTS).error == pytest.approx(error, rel=1e-2)


def test_strings_are_prompts_to_a_diffusers_pipeline():
    diffusers = pytest.importorskip("diffusers")

    class Pipeline(diffusers.DiffusionPipeline):
        def __init__(self, unet, tokenizer):
            self.register_modules(unet=unet, tokenizer=tokenizer)

        def __call__(self, prompt):
            prompts.append(prompt)
            return self.unet(torch.randn(4, 32))

    prompts, pipeline = [], Pipeline(network(), byte_tokenizer())
    bl.quantize(pipeline, bl.Scheme(static=True), calibration=TEXTS)
    assert prompts == TEXTS and bl.report(pipeline.unet)[0].scheme.static
