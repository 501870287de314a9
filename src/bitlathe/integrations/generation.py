"""A lean token loop for compiled models, inside transformers' greedy search and sampling.

transformers' own loop takes 2 ms a token once the weights have swept the caches, which is half of a
small model's arithmetic. So it reads the prompt and takes the first step, and this loop goes on
with the same processors, criteria and streamer. Other models are passed straight through.

The public `custom_generate` cannot serve: it is not given the streamer, it replaces beam search
too, and `pipeline()` and every other caller would have to pass it.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from bitlathe.graph.compiled import is_compiled
from bitlathe.graph.watching import ModelCall, Watch, watching
from bitlathe.integrations.decoding import cache_in
from bitlathe.integrations.stepping import Array, Stepper

_Mixin: Any = transformers.GenerationMixin
_their_loop = _Mixin._sample


@wraps(_their_loop)
def _sample(
    self: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **keywords: Any,
) -> Any:
    config = generation_config
    theirs = partial(_their_loop, self, input_ids, logits_processor, **keywords)
    if not is_compiled(self) or synced_gpus or not _is_plain(self, config):
        return theirs(stopping_criteria, config, synced_gpus, streamer)
    with watching() as watch:
        handover = _Handover(stopping_criteria, self, cache_in(keywords), watch)
        result = theirs(handover, config, False, None if streamer is None else _Unending(streamer))
    if handover.stepper is not None:
        with handover.stepper:
            loop = _Loop(config, logits_processor, stopping_criteria, streamer)
            result = loop.continued(result, handover.stepper, handover.finished.numpy())
    if streamer is not None:
        streamer.end()
    return result


def _is_plain(model: Any, config: Any) -> bool:
    """Nothing but logits is wanted, and the model has no ways of its own between steps."""
    hooks = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
    inherited = all(getattr(model, name) == getattr(_Mixin, name).__get__(model) for name in hooks)
    wanted = config.output_attentions or config.output_hidden_states
    return inherited and not (wanted or model.config.is_encoder_decoder)


class _Handover(transformers.StoppingCriteriaList):  # type: ignore[misc]
    """The user's criteria, which also stop the loop once there is a step to go on from."""

    def __init__(self, criteria: Any, model: nn.Module, cache: Any, watch: Watch) -> None:
        super().__init__(criteria)
        self._model, self._cache, self._watch = model, cache, watch
        self.stepper: Stepper | None = None
        self.finished = torch.tensor(False)

    def __call__(self, input_ids: Any, scores: Any, **options: Any) -> Any:
        self.finished = self.finished | super().__call__(input_ids, scores, **options)
        step, self._watch.last = self._watch.last, None
        if step is not None and not self.finished.all() and self._can_continue(step):
            self.stepper = Stepper(step)
            return torch.ones_like(self.finished)
        return self.finished

    def _can_continue(self, step: ModelCall) -> bool:
        # A processor may have called the model too, with a cache of its own.
        is_ours = step.model is self._model and cache_in(step.keywords) is self._cache
        return is_ours and Stepper.suits(step.keywords)


class _Unending:
    def __init__(self, streamer: Any) -> None:
        self.put = streamer.put

    def end(self) -> None:
        pass


class _Loop:
    def __init__(self, config: Any, processors: Any, criteria: Any, streamer: Any) -> None:
        self._samples, self._streamer = config.do_sample, streamer
        self._processors = [_processor(each) for each in processors]
        self._criteria = [_criterion(each) for each in criteria]
        pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self._pad = int(config._pad_token_tensor) if pads else None

    def continued(self, result: Any, stepper: Stepper, finished: Array) -> Any:
        """`result` is the sequences so far, or an output that holds them."""
        ids = getattr(result, "sequences", result).numpy()
        scores, raw = getattr(result, "scores", None), getattr(result, "logits", None)
        while not finished.all():
            logits = stepper.logits(ids[:, -1:].copy()).float().numpy()[:, -1].copy()
            raw = raw and (*raw, torch.tensor(logits))
            for process in self._processors:
                logits = process(ids, logits)
            scores = scores and (*scores, torch.from_numpy(logits))
            tokens = self._chosen(logits)
            if self._pad is not None:
                tokens[finished] = self._pad
            ids = np.concatenate([ids, tokens[:, None]], axis=1)
            for stops in self._criteria:
                finished = finished | stops(ids, scores)
            if self._streamer is not None:
                self._streamer.put(torch.from_numpy(tokens))
        if isinstance(result, Tensor):
            return torch.from_numpy(ids)
        result.sequences, result.scores, result.logits = torch.from_numpy(ids), scores, raw
        return result

    def _chosen(self, logits: Array) -> Array:
        if not self._samples:
            return logits.argmax(axis=1)  # type: ignore[no-any-return]
        return torch.multinomial(torch.from_numpy(logits).softmax(-1), 1).numpy()[:, 0]


def _processor(theirs: Any) -> Callable[[Array, Array], Array]:
    """The commonest two search the whole vocabulary for the tokens that they ban."""
    if type(theirs) is transformers.MinLengthLogitsProcessor:
        shortest = theirs.min_length
    elif type(theirs) is transformers.MinNewTokensLengthLogitsProcessor:
        shortest = theirs.prompt_length_to_skip + theirs.min_new_tokens
    else:
        return lambda ids, logits: theirs(torch.from_numpy(ids), torch.from_numpy(logits)).numpy()
    ends = theirs.eos_token_id.flatten().tolist()

    def ban_ends(ids: Array, logits: Array) -> Array:
        if ids.shape[1] < shortest:
            logits[:, [end for end in ends if 0 <= end < logits.shape[1]]] = -np.inf
        return logits

    return ban_ends


def _criterion(theirs: Any) -> Callable[[Array, Any], Any]:
    def in_torch(ids: Array, scores: Any) -> Array:
        return np.asarray(theirs(torch.from_numpy(ids), scores), dtype=bool)

    if type(theirs) is transformers.EosTokenCriteria:
        ends = set(theirs.eos_token_id.flatten().tolist())
        return lambda ids, _: [token in ends for token in ids[:, -1].tolist()]
    if type(theirs) is transformers.MaxLengthCriteria:  # it also warns past the model's context
        quiet = min(theirs.max_length, theirs.max_position_embeddings or theirs.max_length)
        return lambda ids, scores: ids.shape[1] >= quiet and in_torch(ids, scores)
    return in_torch


_Mixin._sample = _sample
