"""What users hand to `quantize` and `compile` in place of one model."""

import copy
import inspect
import pickle

import diffusers
import pytest
import tokenizers
import torch
import transformers

import bitlathe as bl
from graph.test_transformers import bert, twins
from support.plans import planned, thorough
from tiny_models import TOKENS, error, mlp, operators


def tokenizer():
    words = {word: n for n, word in enumerate(["[PAD]", "a", "small", "red", "lathe"])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[PAD]"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="[PAD]")


def test_forward_runs_the_plan_and_stays_a_method():
    model, eager = twins(bert())
    assert error(planned(model.forward, TOKENS)[0], eager(TOKENS)[0]) < 1e-3
    assert inspect.signature(model.forward) == inspect.signature(eager.forward)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert duplicate.forward.__self__ is duplicate
        assert "plan" not in operators(duplicate.forward, TOKENS)
    planned(bl.compile(duplicate).forward, TOKENS)
    model.register_forward_hook(lambda *_: pytest.fail("`forward` passes hooks by"))
    model.forward(TOKENS)


def test_each_model_of_a_list_is_compiled():
    planned(bl.compile(bl.quantize(torch.nn.ModuleList([mlp()])))[0], torch.ones(2, 64))


def test_a_transformers_pipeline():
    pipeline = transformers.pipeline("feature-extraction", bert(), tokenizer=tokenizer())
    expected = pipeline("a small red lathe", return_tensors=True)
    assert bl.compile(bl.quantize(pipeline)) is pipeline
    assert 0 < error(planned(pipeline, "a small red lathe", return_tensors=True), expected) < 0.03
    small = bl.report(pipeline).nbytes
    assert bl.dequantize(pipeline) is pipeline and bl.report(pipeline).nbytes > small


@thorough
def test_a_diffusers_pipeline():
    blocks = {"block_out_channels": (32,), "layers_per_block": 1, "sample_size": 8}
    unet = diffusers.UNet2DModel(
        **blocks, down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",)
    )
    pipeline = diffusers.LDMPipeline(
        diffusers.VQModel(**blocks).eval(), unet.eval(), diffusers.DDIMScheduler()
    )

    def draw():
        options = {"generator": torch.manual_seed(0), "output_type": "np"}
        return torch.from_numpy(pipeline(num_inference_steps=2, **options).images)

    expected = draw()
    assert bl.compile(bl.quantize(pipeline)) is pipeline
    assert 0 < error(planned(draw), expected) < 0.05
    assert isinstance(unet.mid_block.resnets[0].conv1, bl.nn.Conv2d)
    assert type(pipeline.vqvae.decoder.mid_block.resnets[0].conv1) is torch.nn.Conv2d
    planned(pipeline.vqvae.decode, torch.randn(1, 3, 8, 8))


@pytest.mark.parametrize("part", [lambda st: st, lambda st: st[0].auto_model])
def test_a_sentence_transformer(part, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    bert().save_pretrained(tmp_path), tokenizer().save_pretrained(tmp_path)
    model, texts = bl.quantize(library.SentenceTransformer(str(tmp_path))), ["a red lathe", "a"]
    expected = model.encode(texts, convert_to_tensor=True)
    bl.compile(part(model))
    assert error(planned(model.encode, texts, convert_to_tensor=True), expected) < 1e-2


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match="a pipeline of transformers or diffusers, not str"):
        bl.quantize("gpt2")
