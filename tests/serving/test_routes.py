"""The routes for other kinds of model, and tool calls, from a server in this process."""

import io
import json

import numpy as np
import openai
import pytest
import soundfile
import torch
import transformers

from bitlathe.integrations.pretrained import Pretrained
from bitlathe.integrations.source import Source
from bitlathe.serving.api import app
from bitlathe.serving.api.requests import Service
from support.serving import client_of
from support.tiny_llama import SIZES, byte_tokenizer, tiny_llama
from support.tiny_whisper import tiny_whisper

TEXTS = ["a", "longer text", "other"]


def bert(kind, **options):
    config = transformers.BertConfig(vocab_size=257, num_attention_heads=2, **SIZES, **options)
    return kind(config)


def write_modules(folder, pooling, *more):
    kinds = {"Transformer": "", "Pooling": "1_Pooling"} | dict.fromkeys(more, "2")
    modules = [{"type": f"sentence_transformers.models.{x}", "path": kinds[x]} for x in kinds]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        (None, lambda states: torch.nn.functional.normalize(states.mean(0), dim=0)),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
    ],
)
def test_embeddings(pooling, pool, tmp_path):
    model, tokenizer = bert(transformers.BertModel), byte_tokenizer()
    if pooling:
        write_modules(tmp_path, pooling)
    with client_of(model, tokenizer, tmp_path) as client:
        expected = [pool(model(**tokenizer(x, return_tensors="pt"))[0][0]) for x in TEXTS]
        for options in ({}, {"encoding_format": "float"}):  # the client's default is base64
            found = client.embeddings.create(model="tiny", input=TEXTS, **options)
            torch.testing.assert_close([torch.tensor(x.embedding) for x in found.data], expected)
        assert found.usage.total_tokens == len("".join(TEXTS))
        (one,) = client.embeddings.create(model="tiny", input=tokenizer.encode(TEXTS[1])).data
        torch.testing.assert_close(torch.tensor(one.embedding), expected[1])
        with pytest.raises(openai.BadRequestError, match="401 tokens; the context holds 400"):
            client.embeddings.create(model="tiny", input="a" * 401)


def test_a_module_that_the_server_lacks_is_named(tmp_path):
    write_modules(tmp_path, {"pooling_mode": "mean"}, "Dense")
    subject = Pretrained(bert(transformers.BertModel), byte_tokenizer())
    with pytest.raises(ValueError, match="has a Dense module"):
        app.model_routes(subject, Source(str(tmp_path), {}), Service("tiny", 400, 1, 1))


def test_rerank(tmp_path):
    model = bert(transformers.BertForSequenceClassification, num_labels=1, initializer_range=0.2)
    with client_of(model, tokenizer := byte_tokenizer(), tmp_path) as client:
        scores = [model(**tokenizer("q", x, return_tensors="pt")).logits.sigmoid() for x in TEXTS]
        body = {"query": "q", "documents": TEXTS, "top_n": 2, "return_documents": True}
        results = client.post("/rerank", body=body, cast_to=object)["results"]
    best = sorted(zip(map(float, scores), TEXTS, strict=True), reverse=True)[:2]
    found = [(each["relevance_score"], each["document"]["text"]) for each in results]
    assert found == [(pytest.approx(score, abs=1e-5), text) for score, text in best]


def test_transcriptions(tmp_path):
    model, processor = tiny_whisper()
    features, tokenizer = processor.feature_extractor, processor.tokenizer
    sound, file = np.sin(np.arange(8000) / 9, dtype=np.float32), io.BytesIO()
    soundfile.write(file, np.stack([sound, sound], 1), 16_000, "FLOAT", format="WAV")
    with client_of(model, processor, tmp_path) as client:
        written = model.generate(**features(sound, sampling_rate=16_000, return_tensors="pt"))
        found = client.audio.transcriptions.create(model="tiny", file=("a.wav", file.getvalue()))
        assert found.text == tokenizer.decode(written[0], skip_special_tokens=True).strip() != ""
        with pytest.raises(openai.BadRequestError, match="no recording in WAV"):
            client.audio.transcriptions.create(model="tiny", file=("a.wav", b"words"))


@pytest.mark.filterwarnings("ignore:this model answers one request at a time")
def test_tool_calls(tmp_path):
    model, tokenizer = tiny_llama(max_position_embeddings=400), byte_tokenizer()
    shape = {"type": "function", "function": "{content}"}
    call = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
    fields = {"tool_calls": call | {"transform": shape}, "content": {"content": "text"}}
    tokenizer.response_template = {"start_anchor": "A:", "fields": fields}
    script = tokenizer.encode('<call>{"name": "add", "arguments": {"a": 1}}</call><end>')

    def recite(_, args, kwargs, output):
        output.logits[0, -1, script[kwargs["cache"].get_seq_length() - len("Q: x A:")]] = 99

    tools = [{"type": "function", "function": {"name": "add"}}]
    request = {"model": "tiny", "messages": [{"role": "user", "content": "x"}], "tools": tools}
    with client_of(model, tokenizer, tmp_path) as client:
        model.register_forward_hook(recite, with_kwargs=True)
        (whole,) = client.chat.completions.create(**request).choices
        (streamed,) = list(client.chat.completions.create(**request, stream=True))[-1].choices
    for choice, message in ((whole, whole.message), (streamed, streamed.delta)):
        function = message.tool_calls[0].function
        assert (function.name, function.arguments) == ("add", '{"a": 1}')
        assert choice.finish_reason == "tool_calls"
