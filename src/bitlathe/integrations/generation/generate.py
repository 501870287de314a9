"""`generate()` of a compiled model.

transformers prepares the call as always, and hands it to our loop through `custom_generate`. If the
loop declines, the call starts again without it. Nothing but the one model is changed.
"""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from copy import copy
from functools import update_wrapper
from inspect import signature
from types import MethodType
from typing import Any

import torch
import transformers
from torch import Tensor

from bitlathe.compat import transformers as compat
from bitlathe.dispatch import Choice, best_target, record
from bitlathe.dispatch.isa import REFERENCE
from bitlathe.generation.decoder import Decoder
from bitlathe.graph.compiled import GenerationOptions, objection_to_plans, without_plans
from bitlathe.integrations.generation import (
    CACHE_KEYWORDS,
    DeclinedError,
    RightPaddingError,
    require,
)
from bitlathe.integrations.generation.call import Call, require_plain_steps, require_served
from bitlathe.integrations.generation.decoders import Decoders, takes_positions
from bitlathe.integrations.generation.stop_strings import StopStrings

_KERNEL = "generate.native"
_CALL: ContextVar[Call] = ContextVar("call")
# The tensors that we know. Any other, such as a picture, may bear only on the prompt.
_TENSORS = {"inputs", "input_ids", "input_features", "attention_mask", "position_ids"}
_TENSORS |= {"decoder_input_ids", "decoder_attention_mask", "prompt_ids", "inputs_embeds"}
_TENSORS |= {"eos_token_id", "pad_token_id", "bos_token_id", "decoder_start_token_id"}
_TENSORS |= {"negative_prompt_ids", "negative_prompt_attention_mask"}


class Generate:
    """It stands in one model's `generate` attribute. A copy or a pickle gets the usual method."""

    def __init__(self, model: Any, options: GenerationOptions) -> None:
        self.model, self.options, self.decoders = model, options, Decoders(model)
        self._assistant: Decoders | None = None  # the last one
        self._theirs = MethodType(type(model).generate, model)
        self._signature = signature(self._theirs)
        update_wrapper(self, self._theirs, updated=())

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.model, "generate")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(self._signature.parameters, args, strict=False))
        try:
            require(len(named) == len(args) and not named.keys() & kwargs, "it is called wrongly")
            return self._ours(named | kwargs)
        except DeclinedError as declined:
            reason, is_eager = str(declined), isinstance(declined, RightPaddingError)
        record(Choice("generate", "transformers", REFERENCE, "the token loop", {_KERNEL: reason}))
        with without_plans(reason) if is_eager else nullcontext():
            return self._theirs(*args, **kwargs)

    def _ours(self, keywords: dict[str, Any]) -> Any:
        model = self.model

        def setting(name: str) -> Any:
            configs = keywords.get("generation_config"), model.generation_config
            values = (getattr(config, name, None) for config in configs)
            return keywords.get(name, next((x for x in values if x is not None), None))

        self.require_known(keywords)
        require_served(setting)
        self.decoders.require_traceable()
        # `custom_generate` would be given none of these.
        streamer, assistant, tokenizer = (
            keywords.pop(name, None) for name in ("streamer", "assistant_model", "tokenizer")
        )
        if (strings := setting("stop_strings")) is not None:
            require(tokenizer is not None, "its stop strings come without a tokenizer")
            strings = (strings,) if isinstance(strings, str) else tuple(strings)
            require(strings and all(strings), "a stop string is empty")
            criteria = transformers.StoppingCriteriaList(keywords.get("stopping_criteria") or ())
            if not any(type(each) is transformers.StopStringCriteria for each in criteria):
                criteria.append(StopStrings(tokenizer, strings))
            keywords |= {"stop_strings": None, "stopping_criteria": criteria}
        if "encoder_outputs" in keywords:  # it is repeated for the beams in place, and so only once
            keywords["encoder_outputs"] = copy(keywords["encoder_outputs"])
        has_cache = any(keywords.get(name) is not None for name in CACHE_KEYWORDS)
        helper = None if assistant is None else self._decoders_of(assistant)
        token = _CALL.set(Call(model, self.decoders, self.options, streamer, helper, has_cache))
        try:
            return self._theirs(**keywords, custom_generate=_loop)
        finally:
            _CALL.reset(token)

    def _decoders_of(self, assistant: Any) -> Decoders:
        """An assistant that is not compiled gets a graph too, and is otherwise left alone."""
        if isinstance(generate := vars(assistant).get("generate"), Generate):
            return generate.decoders
        if self._assistant is None or self._assistant.model is not assistant:
            self._assistant = Decoders(assistant)
        return self._assistant

    def require_known(self, keywords: dict[str, Any]) -> None:
        with torch.no_grad():
            objection = objection_to_plans()
        require(objection is None, str(objection))
        require(best_target() is not None, "generated code is off")
        require(keywords.pop("custom_generate", None) is None, "it is given custom_generate")
        require(not keywords.get("synced_gpus"), "it keeps in step with other processes")
        own = compat.own_decoding_step(self.model)
        require(own is None, f"the model has its own {own}")
        others = {n: x for n, x in keywords.items() if isinstance(x, Tensor) and n not in _TENSORS}
        if others:  # to decline later would be to encode a picture for nothing
            require(not self.model.config.is_encoder_decoder, f"it is given {min(others)}")
            ids = torch.zeros(1, 2, dtype=torch.long)
            require_plain_steps(self.model, ids, {"use_cache": True, **others})


def _loop(model: Any, input_ids: Tensor, **keywords: Any) -> Any:
    call = _CALL.get()
    require(model is call.model, "another model writes its tokens")
    output, summary = call.run(input_ids, **keywords)
    record(Choice("generate", _KERNEL, getattr(best_target(), "name", REFERENCE), summary))
    return output


def ragged_decoder(model: Any, context: int) -> Decoder:
    """For a batch that sequences of any lengths up to `context` may join."""
    if not isinstance(generate := vars(model).get("generate"), Generate):
        raise DeclinedError("it is not compiled")
    require(not model.config.is_encoder_decoder, "it has an encoder")
    require(takes_positions(model), "it takes no positions")
    generate.require_known({})
    generate.decoders.require_traceable()
    generate.decoders.require_steady(context)
    return generate.decoders.open(generate.options.format)[0]


def install(model: Any, options: GenerationOptions) -> None:
    present: Callable[..., Any] | None = vars(model).get("generate")
    if isinstance(present, Generate) and present.model is model:
        present.options = options
    elif present is None or present == MethodType(type(model).generate, model):
        vars(model)["generate"] = Generate(model, options)
