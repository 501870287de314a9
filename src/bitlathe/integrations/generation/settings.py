"""transformers' logits processors and stopping criteria, as the loop's rules and criteria.

The usual ones have quick equivalents. Any other is called just as transformers would call it.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from bitlathe.generation.sampling import Criterion, Policy
from bitlathe.generation.scores import (
    Ban,
    MinP,
    RepetitionPenalty,
    Rule,
    Scores,
    Temperature,
    TopK,
    TopP,
)
from bitlathe.generation.sequence import Array


def _flat(tokens: Any) -> Array:
    return np.asarray(tokens, np.int64).reshape(-1)


def _if_plain(theirs: Any, rule: Rule) -> Rule | None:
    is_plain = theirs.filter_value == -np.inf and getattr(theirs, "min_tokens_to_keep", 1) == 1
    return rule if is_plain else None


def _repetition_penalty(theirs: Any) -> Rule:
    ignored = theirs.prompt_ignore_length
    return RepetitionPenalty(theirs.penalty, 0 if ignored is None else np.asarray(ignored))


_RULES: dict[str, Callable[[Any], Rule | None]] = {
    "MinLengthLogitsProcessor": lambda x: Ban(_flat(x.eos_token_id), range(x.min_length)),
    "MinNewTokensLengthLogitsProcessor": lambda x: Ban(
        _flat(x.eos_token_id), range(x.prompt_length_to_skip + x.min_new_tokens)
    ),
    "SuppressTokensLogitsProcessor": lambda x: Ban(_flat(x.suppress_tokens), range(sys.maxsize)),
    "SuppressTokensAtBeginLogitsProcessor": lambda x: Ban(
        _flat(x.begin_suppress_tokens), range(x.begin_index, x.begin_index + 1)
    ),
    "RepetitionPenaltyLogitsProcessor": _repetition_penalty,
    "TemperatureLogitsWarper": lambda x: Temperature(x.temperature),
    "TopKLogitsWarper": lambda x: _if_plain(x, TopK(x.top_k)),
    "TopPLogitsWarper": lambda x: _if_plain(x, TopP(x.top_p)),
    "MinPLogitsWarper": lambda x: _if_plain(x, MinP(x.min_p)),
}


def _in_torch(theirs: Any) -> Criterion:
    def stops(ids: Array, scores: tuple[Tensor, ...] | None) -> Array:
        return np.asarray(theirs(torch.from_numpy(ids), scores), dtype=bool)

    return stops


def _ends(theirs: Any) -> Criterion:
    ends = set(_flat(theirs.eos_token_id).tolist())
    return lambda ids, _: np.array([token in ends for token in ids[:, -1].tolist()])


def _max_length(theirs: Any) -> Criterion:
    """Theirs also warns past the model's context."""
    stops = _in_torch(theirs)
    quiet = min(theirs.max_length, theirs.max_position_embeddings or theirs.max_length)
    return lambda ids, scores: ids.shape[1] >= quiet and stops(ids, scores)


_CRITERIA: dict[str, Callable[[Any], Criterion]] = {
    "EosTokenCriteria": _ends,
    "MaxLengthCriteria": _max_length,
}


def _translated(theirs: Any, table: dict[str, Any]) -> Any:
    """None for a subclass, or if a new version has other attributes."""
    name = type(theirs).__name__
    if name not in table or type(theirs) is not getattr(transformers, name, None):
        return None
    try:
        return table[name](theirs)
    except AttributeError:
        return None


def _rule(theirs: Any, ours: Rule | None) -> Rule:
    called = transformers.LogitsProcessorList([theirs])

    def rule(ids: Array, scores: Scores) -> Scores:
        if ours is not None and scores.is_float32:
            return ours(ids, scores)
        return Scores.of(called(torch.from_numpy(ids), scores.tensor()))

    return rule


def end_tokens(config: Any) -> list[int]:
    return [] if config.eos_token_id is None else _flat(config.eos_token_id).tolist()


def pad_token(config: Any) -> int | None:
    pad = config.pad_token_id
    return next(iter(end_tokens(config)), None) if pad is None else int(pad)


def policy_of(config: Any, processors: list[Any], criteria: list[Any]) -> tuple[Policy, bool]:
    """Also whether anything outside the loop gets to see the scores."""
    rules = [_translated(each, _RULES) for each in processors]
    pads = any(hasattr(each, "eos_token_id") for each in criteria)
    details = config.return_dict_in_generate
    policy = Policy(
        rules=list(map(_rule, processors, rules)),
        criteria=[_translated(each, _CRITERIA) or _in_torch(each) for each in criteria],
        samples=bool(config.do_sample),
        pad=pad_token(config) if pads else None,
        logits=() if details and config.output_logits else None,
        scores=() if details and config.output_scores else None,
    )
    return policy, bool(details) or None in rules
