"""Compiled transformers models against eager ones."""

import copy

import torch
import transformers
from torch._dynamo.utils import counters

import bitlathe as bl
from support.plans import left_to_pytorch, thorough
from tiny_models import TOKENS, causal_model, error

DETAILS = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


def twins(model):
    eager = bl.quantize(model, bl.Scheme("int8", matmul="int16"))
    return bl.compile(copy.deepcopy(eager)), eager


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


def same_generation(models, ids, tokens=8, **options):
    outputs = []
    for model in models:
        torch.manual_seed(0)
        outputs.append(model.generate(ids, max_new_tokens=tokens, **DETAILS, **options))
    ours, theirs = outputs
    assert torch.equal(ours.sequences, theirs.sequences)
    for name in ("logits", "scores"):
        torch.testing.assert_close(ours[name], theirs[name], atol=2e-3, rtol=0)
    return outputs


class Collector:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens.tolist())

    def end(self):
        self.events.append("end")


def test_one_graph_serves_every_prompt_and_way_of_sampling():
    models = twins(causal_model(num_hidden_layers=2))
    counters.clear()
    for length in (16, 1, 2, 40):  # the first is the depth of a head
        outputs = same_generation(models, torch.arange(3, 3 + length)[None], min_new_tokens=8)
    same_generation(models, TOKENS[:1], do_sample=True, top_k=5, repetition_penalty=1.3)
    same_generation(models, TOKENS[:1], tokens=300, min_new_tokens=300, do_sample=True, top_k=2)
    streams = [Collector(), Collector()]
    for model, stream in zip(models, streams, strict=True):
        model.generate(TOKENS[:1], max_new_tokens=6, streamer=stream)
    assert streams[0].events == streams[1].events
    assert counters["stats"]["unique_graphs"] == 1

    for ours, theirs in zip(*(cache_of(output).layers for output in outputs), strict=True):
        assert error(ours.keys, theirs.keys) < 1e-3
    assert left_to_pytorch(models[0].generate, TOKENS[:1], max_new_tokens=4) == []


def test_padded_batches_that_end_at_different_times_and_beams():
    models, mask = twins(causal_model()), torch.ones_like(TOKENS)
    mask[0, :2] = 0
    ours, _ = same_generation(models, TOKENS, attention_mask=mask, do_sample=True)
    end = int(ours.sequences[0, -4])
    ours, _ = same_generation(models, TOKENS, attention_mask=mask, do_sample=True, eos_token_id=end)
    assert ours.sequences[0, -1] == 0
    same_generation(models, TOKENS, attention_mask=mask, num_beams=2)


def test_a_cache_grows_in_place_and_may_still_be_continued_twice():
    model, eager = twins(causal_model())
    start = model.generate(TOKENS[:1], max_new_tokens=3, **DETAILS)
    keyword = "cache" if "cache" in start else "past_key_values"
    old = cache_of(start).layers[0].keys
    branches = [copy.deepcopy(cache_of(start)) for _ in range(3)]
    for cache in branches:
        cache.layers[0].keys = old
    for each, token, cache in zip((model, model, eager), (5, 6, 5), branches, strict=True):
        each(torch.tensor([[token]]), **{keyword: cache})
    first, second, expected = (cache.layers[0].keys for cache in branches)
    assert first.data_ptr() == old.data_ptr() != second.data_ptr()
    assert error(first, expected) < 1e-3


@thorough
def test_hooks_see_every_step():
    model, _ = twins(causal_model())
    calls = []
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    model.generate(TOKENS[:1], min_new_tokens=4, max_new_tokens=4)
    assert len(calls) == 4


@thorough
def test_a_sliding_window_that_fills_up():
    models = twins(causal_model("mistral", sliding_window=12))
    same_generation(models, TOKENS[:1], tokens=9, do_sample=True)


@thorough
def test_an_encoder_with_padding():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=128, num_attention_heads=4, **sizes)
    models = twins(transformers.BertModel(config).eval())
    ours, theirs = (model(TOKENS, attention_mask=TOKENS > 4).last_hidden_state for model in models)
    assert error(ours, theirs) < 1e-3
