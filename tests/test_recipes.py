"""Each recipe runs as it stands. Tiny models, in folders with the hub's names, stand in."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import soundfile
import transformers
from PIL import Image

import bitlathe as bl
from support.manual import RECIPES, text_of
from support.plans import thorough
from support.serving import client_of
from support.tiny_llama import SIZES, byte_tokenizer, tiny_llama
from support.tiny_whisper import tiny_whisper


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recipe(title):
    return re.search(f"## {title}\n.*?```python\n(.*?)```", text_of(RECIPES), re.DOTALL)[1]


def kernels_of(title):
    return {choice.kernel for choice in bl.explain(exec, recipe(title), {})}


def save_bert(name):
    config = transformers.BertConfig(vocab_size=257, num_attention_heads=2, **SIZES)
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    for part in (transformers.BertModel(config), tokenizer):
        part.save_pretrained(name)


def test_sentence_embeddings():
    pytest.importorskip("sentence_transformers")
    save_bert("sentence-transformers/all-MiniLM-L6-v2")
    assert "plan.native" in kernels_of("Sentence embeddings")


@pytest.mark.filterwarnings("ignore:.*stayed float")
def test_speech_to_text():
    for part in tiny_whisper():
        part.save_pretrained("openai/whisper-base")
    soundfile.write("speech.wav", np.sin(np.arange(4000) / 5), 8000)
    assert "generate.native" in kernels_of("Speech to text")


def test_timm(monkeypatch):
    timm = pytest.importorskip("timm")
    tiny = partial(timm.create_model, "test_resnet")
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: tiny())
    Image.new("L", (40, 30), 99).save("photo.jpg")
    assert "plan.native" in kernels_of("Classifying pictures with timm")


@thorough
def test_a_diffusers_pipeline():
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)
    diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).save_pretrained(
        "google/ddpm-cifar10-32"
    )
    assert "plan.native" in kernels_of("A diffusers pipeline")
    assert Image.open("painted.png").size == (8, 8)


def test_a_client_of_the_server(tmp_path, capsys):
    model, name = tiny_llama(max_position_embeddings=99), "HuggingFaceTB/SmolLM2-135M-Instruct"
    with client_of(bl.quantize(model), byte_tokenizer(), tmp_path, name) as client:
        exec(recipe("A client of the server").replace("8000", str(client.base_url.port)), {})
    assert len(capsys.readouterr().out) > 10


@thorough
def test_several_workers(monkeypatch):
    save_bert("google-bert/bert-base-uncased")
    Path("workers.py").write_text(recipe("Several workers on one machine"))
    monkeypatch.setenv("PYTHONPATH", str(Path(bl.__file__).parents[1]))
    printed = subprocess.run([sys.executable, "workers.py"], capture_output=True, text=True)
    assert printed.stdout == "[(64,), (64,)]\n", printed.stderr
