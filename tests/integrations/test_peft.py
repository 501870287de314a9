import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

import bitlathe as bl
from support.plans import thorough
from tiny_models import TOKENS, causal_model, error, formats, mlp, operators


def adapted(base, **options):
    torch.manual_seed(1)
    return get_peft_model(base, LoraConfig(r=16, target_modules="all-linear", **options))


def loss_of(model):
    return model(TOKENS, labels=TOKENS).loss


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_lora_trains_on_int4_saves_and_merges(kind, tmp_path):
    model = adapted(bl.quantize(causal_model(kind), "int4")).eval()
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    before = loss_of(model).item()
    for _ in range(8):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    assert loss_of(model) < before - 0.3

    expected = model(TOKENS).logits
    model.save_pretrained(tmp_path)
    again = PeftModel.from_pretrained(bl.quantize(causal_model(kind), "int4"), tmp_path)
    assert torch.equal(again(TOKENS).logits, expected)
    with pytest.raises(RuntimeError, match="bitlathe.dequantize"):
        again.merge_and_unload()
    assert error(bl.dequantize(model).merge_and_unload()(TOKENS).logits, expected) < 0.02


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_adapter_gradients_are_close_to_those_on_the_float_base(options):
    def gradient(model):
        model.gradient_checkpointing_enable()
        loss_of(model.train()).backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    ours = gradient(adapted(bl.quantize(causal_model()), **options))
    assert error(ours, gradient(adapted(causal_model(), **options))) < 0.05


@pytest.mark.parametrize(
    ("dtype", "dropout"),
    [(torch.float32, 0.0), (torch.float32, 0.2), pytest.param(torch.bfloat16, 0.0, marks=thorough)],
)
def test_fused_layers_train_as_pefts_own_code_does(dtype, dropout):
    options = {"init_lora_weights": False, "lora_dropout": dropout}
    model = adapted(bl.quantize(mlp().to(dtype), bl.Scheme(matmul="dequantize")), **options)
    model.add_adapter("second", LoraConfig(r=3, target_modules=["3"], **options))
    model.base_model.set_adapter(["default", "second"])
    x = torch.randn(5, 64, dtype=dtype, requires_grad=True)

    def results():
        torch.manual_seed(0)
        y, learning = model.train()(x), [p for p in model.parameters() if p.requires_grad]
        return y, *torch.autograd.grad(y.square().sum(), [x, *learning])

    assert operators(results).count("low_rank") == 6
    ours, seen = results(), []
    for layer in model.base_model.model[::3]:
        layer.base_layer.register_forward_hook(lambda *given: seen.append(given))
    assert "low_rank" not in operators(results) and len(seen) == 2
    for found, expected in zip(ours, results(), strict=True):
        assert error(found, expected) < (1e-5 if dtype == torch.float32 else 0.02)


def test_quantizing_afterwards_leaves_the_adapters_trainable():
    found = formats(bl.quantize(adapted(causal_model())))
    assert all((format == "float32") == ("lora_" in name) for name, format in found.items())
