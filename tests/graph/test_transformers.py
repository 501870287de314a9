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
from support.plans import planned, thorough
from tiny_models import TOKENS, causal_model, error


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


def test_the_number_of_logits_may_vary():
    models = twins(causal_model())
    for kept in (2, 3):
        assert error(*(model(TOKENS, logits_to_keep=kept).logits for model in models)) < 1e-3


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
    assert traces() == (1, 0)


@thorough
def test_hooks_see_every_step():
    model, _ = twins(causal_model())
    calls = []
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    model.generate(TOKENS[:1], min_new_tokens=4, max_new_tokens=4)
    assert len(calls) == 4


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
