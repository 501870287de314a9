"""Checking `generate()` of a compiled model against the eager one."""

import copy
import re

import torch

import bitlathe as bl

DETAILS = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


def twins(model, cache="float32"):
    """A compiled copy and the eager model, on a route that leaves rounding little to amplify."""
    eager = bl.quantize(model, bl.Scheme("int8", matmul="int16"))
    return bl.compile(copy.deepcopy(eager), cache=cache), eager


def explained(model, *args, **options):
    """The output with a fixed seed, and what `explain` says of the token loop."""
    outputs = []
    torch.manual_seed(0)
    choices = bl.explain(lambda: outputs.append(model.generate(*args, **options)))
    return outputs[0], [choice for choice in choices if choice.op == "generate"]


def native(model, *args, **options):
    """The output, which our loop must have written, and the number of its passes."""
    output, choices = explained(model, *args, **options)
    assert choices and all(choice.kernel == "generate.native" for choice in choices), choices
    return output, sum(int(re.search(r"(\d+) passes", each.problem)[1]) for each in choices)


def same_generation(models, ids, tokens=8, *, declined=None, **options):
    """Our loop must run, unless a reason is expected that matches `declined`."""
    options = {"max_new_tokens": tokens, **DETAILS, **options}
    if declined is None:
        ours, _ = native(models[0], ids, **options)
    else:
        ours, (choice,) = explained(models[0], ids, **options)
        assert re.search(declined, choice.rejected["generate.native"])
    theirs, _ = explained(models[1], ids, **options)
    assert type(ours) is type(theirs) and ours.keys() == theirs.keys()
    for name in ours.keys() - {"cache", "attentions", "hidden_states"}:
        torch.testing.assert_close(ours[name], theirs[name], atol=2e-3, rtol=1e-3)
    return ours, theirs


def same_caches(ours, theirs, is_real=None):
    """Where `is_real` marks padding, ours holds zeros."""
    assert type(ours) is type(theirs) and ours.get_seq_length() == theirs.get_seq_length()
    for own, other in zip(ours, theirs, strict=True):
        for x, y in zip(own, other, strict=True):
            if is_real is not None and y is not None and y.dim() == 4:
                y = y * is_real[:, None, -y.shape[2] :, None]
            torch.testing.assert_close(x, y, atol=2e-3, rtol=2e-3)


class Collector:
    """A streamer."""

    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens.tolist())

    def end(self):
        self.events.append("end")
