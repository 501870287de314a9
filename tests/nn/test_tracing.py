import io

import pytest
import torch
from torch import nn

import bitlathe as bl
from tiny_models import TOKENS, TiedModel, causal_model, error, mlp, operators

X = torch.randn(2, 5, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Logits(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.model = causal_model(kind)

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


MODELS = {
    "tied": (TiedModel, TOKENS),
    "strided": (lambda: nn.Sequential(nn.Linear(64, 32)), X.transpose(0, 1)),
    "encoder": (lambda: nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).eval(), X),
    "mixtral": (lambda: Logits("mixtral"), TOKENS),
    "gpt2": (lambda: Logits("gpt2"), TOKENS),
}


@pytest.mark.parametrize("name", MODELS)
def test_compile_gives_one_graph_on_the_kernels(name):
    make, x = MODELS[name]
    model = bl.quantize(make())
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert error(compiled(x), model(x)) < 1e-4
        assert operators(compiled, x) == operators(model, x)


def test_torchs_fused_attention_operators_run_on_the_kernels():
    layer = nn.TransformerEncoderLayer(
        64, 2, 128, activation="gelu", batch_first=True, norm_first=True
    )
    layer = bl.quantize(layer.eval())
    future, padding = torch.ones(5, 5).triu(1).bool(), torch.arange(5) >= torch.tensor([[5], [3]])

    def run(x):
        attended, weights = layer.self_attn(x, x, x, key_padding_mask=padding)
        return torch.cat([layer(attended, future, padding), weights], dim=-1)

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert error(compiled(X), run(X)) < 1e-4
        assert set(operators(compiled, X)) == {"linear"}


def test_a_compiled_model_follows_its_weights_and_gives_gradients():
    model = bl.quantize(mlp())
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    x = X.clone().requires_grad_()
    ours, eager = (torch.autograd.grad(f(x).square().sum(), x)[0] for f in (compiled, model))
    torch.testing.assert_close(ours, eager)
    model.load_state_dict(bl.quantize(mlp(1)).state_dict())
    assert torch.equal(compiled(x), model(x))
    model.load_state_dict(bl.quantize(mlp(2), "int4").state_dict())
    assert torch.equal(compiled(x), model(x))
    assert model.bfloat16()(X.bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ["tied", "encoder"])
def test_export(name, strict):
    make, x = MODELS[name]
    model = bl.quantize(make())
    batch = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(model, (x,), dynamic_shapes=batch, strict=strict)
    larger = torch.cat([x, x.flip(1)])
    assert error(program.module()(larger), model(larger)) < 1e-4
    assert "dequantize" not in operators(program.module(), x)


def test_an_exported_program_decomposes_saves_and_loads():
    model = bl.quantize(mlp())
    program = torch.export.export(model, (X,))
    for each in (program, program.run_decompositions()):
        file = io.BytesIO()
        torch.export.save(each, file)
        assert error(torch.export.load(io.BytesIO(file.getvalue())).module()(X), model(X)) < 1e-3


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_older_tracers():
    model = bl.quantize(mlp())
    for traced in (torch.fx.symbolic_trace(model), torch.jit.trace(model, X)):
        assert torch.equal(traced(2 * X), model(2 * X))
