"""Compiled transformers models against eager ones."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

import bitlathe as bl
from bitlathe.graph import traced
from bitlathe.graph.direct import DirectCall
from bitlathe.integrations.decoding import TransformersDecoding
from support.plans import left_to_pytorch, planned, thorough
from tiny_models import TOKENS, causal_model, error

DETAILS = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


@pytest.fixture
def traces(monkeypatch):
    """Counts the graphs traced so far: directly, and by TorchDynamo."""
    made, trace = [], traced.trace
    monkeypatch.setattr(traced, "trace", lambda *a, **k: made.append(trace(*a, **k)) or made[-1])
    counters.clear()
    return lambda: (len(made), counters["stats"]["unique_graphs"])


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


def test_two_graphs_serve_every_prompt_and_way_of_sampling(traces):
    models = twins(causal_model(num_hidden_layers=2))
    for length in (16, 1, 2, 40):  # the first is the depth of a head
        outputs = same_generation(models, torch.arange(3, 3 + length)[None], min_new_tokens=8)
    same_generation(models, TOKENS[:1], do_sample=True, top_k=5, repetition_penalty=1.3)
    same_generation(models, TOKENS[:1], tokens=300, min_new_tokens=300, do_sample=True, top_k=2)
    streams = [Collector(), Collector()]
    for model, stream in zip(models, streams, strict=True):
        model.generate(TOKENS[:1], max_new_tokens=6, streamer=stream)
    assert streams[0].events == streams[1].events
    assert traces() == (2, 0)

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


def test_the_number_of_logits_may_vary():
    models = twins(causal_model())
    for kept in (2, 3):
        assert error(*(model(TOKENS, logits_to_keep=kept).logits for model in models)) < 1e-3


@thorough
def test_assisted_generation_needs_few_graphs(traces):
    models, assistant = twins(causal_model()), causal_model(num_hidden_layers=2)
    same_generation(models, TOKENS[:1], tokens=12, assistant_model=assistant)
    same_generation(models, TOKENS[:1].repeat(1, 3), tokens=12, prompt_lookup_num_tokens=3)
    assert traces()[0] <= 4 and traces()[1] == 0


def test_a_processor_may_call_the_model_with_a_cache_of_its_own():
    def contrasted(model):
        start = model(input_ids=TOKENS[1:])
        other = {"cache" if "cache" in start else "past_key_values": cache_of(start)}

        def contrast(ids, scores):
            return scores - model(input_ids=ids[:, -1:], **other).logits[:, -1] / 2

        options = {"max_new_tokens": 6, "min_new_tokens": 6, "logits_processor": [contrast]}
        return torch.stack(model.generate(TOKENS[:1], **options, **DETAILS).scores).softmax(-1)

    assert error(*map(contrasted, twins(causal_model()))) < 1e-3


def test_global_hooks_see_every_step():
    model, calls = twins(causal_model())[0], []
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: calls.append(m)):
        model.generate(TOKENS[:1], min_new_tokens=4, max_new_tokens=4)
    assert calls.count(model.lm_head) == 4


def test_threads_that_start_together_trace_once_inside_a_wrapper(traces):
    eager = twins(causal_model())[1]
    wrapper = bl.compile(torch.nn.ModuleList([copy.deepcopy(eager)]))
    prompts = [torch.arange(3, 6 + extra)[None] for extra in range(4)]
    with ThreadPoolExecutor(4) as pool:
        ours, theirs = (
            list(pool.map(partial(model.generate, max_new_tokens=9, min_new_tokens=9), prompts))
            for model in (wrapper[0], eager)
        )
    assert all(map(torch.equal, ours, theirs))
    assert traces() == (2, 0)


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


def bert(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=128, num_attention_heads=4, **sizes)
    return transformers.BertModel(config).eval()


def same_states(models, ids=TOKENS, tolerance=1e-3, **options):
    ours, theirs = planned(models[0], ids, **options), models[1](ids, **options)
    assert type(ours) is type(theirs) and ours.keys() == theirs.keys()
    assert ours.last_hidden_state.dtype == theirs.last_hidden_state.dtype
    assert error(ours[0], theirs[0]) < tolerance


def test_one_graph_serves_a_padded_encoder_at_every_size(traces):
    models = twins(bert())
    for ids in (TOKENS, TOKENS[:, 1:], TOKENS[:, 3:], TOKENS):
        same_states(models, ids, attention_mask=ids > 4)
    assert traces() == (1, 0)


def test_new_weights_are_used_without_a_new_graph(traces):
    models, other = twins(bert()), twins(bert(1))[1]
    for change in (
        lambda m: None,
        lambda m: m.load_state_dict(other.state_dict()),
        lambda m: m.embeddings.LayerNorm.weight.data.mul_(2),
        lambda m: setattr(m.embeddings.LayerNorm.bias, "data", torch.ones(64)),
        lambda m: setattr(m.encoder.layer[0], "output", twins(bert(2))[1].encoder.layer[0].output),
    ):
        for model in models:
            change(model)
        same_states(models)
    assert traces() == (1, 0)


def test_other_changes_are_traced_anew(traces, monkeypatch):
    models = twins(bert())
    changes = (
        lambda m: None,
        lambda m: setattr(m.embeddings.LayerNorm, "eps", 3.0),
        lambda m: setattr(m.embeddings.LayerNorm.bias, "data", torch.arange(128.0)[::2]),
    )
    for change in changes:
        for model in models:
            change(model)
        same_states(models)
    assert traces() == (len(changes), 0)

    scale, pooler = [1], type(models[0].pooler)
    monkeypatch.setattr(pooler, "forward", lambda _, states: states[:, 0] * scale[0])
    for scale[0] in (2, 3):  # only Dynamo would see this change
        assert error(*(model(TOKENS).pooler_output for model in models)) < 1e-3
    assert traces()[0] == len(changes)


def test_patched_functions_are_left_to_dynamo(monkeypatch):
    from transformers.models.bert import modeling_bert

    def patched(*_):
        raise AssertionError

    model, attention = bert(), modeling_bert.ALL_ATTENTION_FUNCTIONS
    call = DirectCall(
        model, TransformersDecoding().registries(), lambda _: None, 1, generates=False
    )
    for namespace, name in (
        (modeling_bert, "apply_chunking_to_forward"),
        (modeling_bert.BertLayer, "feed_forward_chunk"),
        (torch.nn.functional, "scaled_dot_product_attention"),
        (attention._global_mapping, "sdpa"),
        (attention._local_mapping, "sdpa"),
    ):
        assert call(TOKENS) is not None
        with monkeypatch.context() as patch:
            replace = patch.setitem if isinstance(namespace, dict) else patch.setattr
            replace(namespace, name, patched)
            assert call(TOKENS) is None


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_transforms_see_every_operator():
    models, states = twins(bert()), torch.randn(3, 2, 6, 64)
    assert torch.equal(*(torch.vmap(lambda x, m=m: m(inputs_embeds=x)[0])(states) for m in models))


def test_images_come_back_contiguous(traces):
    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[128], depths=[1])
    models = twins(transformers.ResNetModel(config).eval())
    image = torch.randn(2, 3, 20, 24)
    ours, theirs = (model(image).last_hidden_state for model in models)
    assert error(ours, theirs) < 1e-3 and ours.is_contiguous()
    assert traces() == (1, 0)


def test_a_model_that_sets_itself_up_is_traced_on_the_next_call(traces):
    model, eager = twins(bert())  # transformers adds hooks to collect these states
    expected = torch.stack(eager(TOKENS, output_hidden_states=True).hidden_states)
    for call in (model, partial(planned, model)):
        states = call(TOKENS, output_hidden_states=True).hidden_states
        assert error(torch.stack(states), expected) < 1e-3
    assert traces() == (1, 0)


def test_a_bad_input_raises_what_it_would_eagerly(traces):
    models = twins(bert())
    with pytest.raises(ValueError, match="input_ids or inputs_embeds"):
        models[0]()
    with pytest.raises(RuntimeError, match="600"):
        models[0](torch.zeros(2, 600, dtype=torch.long))
    same_states(models)
    assert traces() == (1, 0)
