"""Small random models, and the measure of "close" for tests of whole layers and models."""

import torch
from torch import nn

import bitlathe as bl

TOKENS = torch.arange(3, 15).view(2, 6)


def error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / expected.norm())


def operators(function, *args, **kwargs):
    return [choice.op for choice in bl.explain(function, *args, **kwargs)]


def formats(model):
    return {row.name: row.format.split()[0] for row in bl.report(model)}


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 96), nn.LayerNorm(96), nn.GELU(), nn.Linear(96, 32)).eval()


class TiedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(100, 64)
        self.body = nn.Linear(64, 64)
        self.head = nn.Linear(64, 100, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("gain", torch.rand(64) + 0.5)

    def forward(self, tokens):
        return self.head(self.body(self.table(tokens)) * self.gain)


def causal_model(kind="llama", **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2}
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **sizes | tokens | options)
    return AutoModelForCausalLM.from_config(config).eval()


def dit():
    from diffusers import DiTTransformer2DModel

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 1, "sample_size": 8}
    return DiTTransformer2DModel(**sizes, num_embeds_ada_norm=20).eval()


def denoised(model):
    latents = torch.randn(2, 4, 8, 8, generator=torch.Generator().manual_seed(1))
    return model(latents.to(model.dtype), torch.tensor([1, 5]), torch.tensor([3, 4])).sample


def same_state(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)
