"""One call of `generate()`, from what transformers has prepared to what it would return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.generation import utils as outputs

from bitlathe.generation.assistant import Assistant
from bitlathe.generation.batch import Batch
from bitlathe.generation.beams import BeamSearch, BeamSettings
from bitlathe.generation.decoder import Decoder
from bitlathe.generation.drafts import Lookup
from bitlathe.generation.sampling import Policy, Sampling
from bitlathe.generation.sequence import Array, Drafter, Sequence
from bitlathe.graph.compiled import GenerationOptions
from bitlathe.integrations.generation import DeclinedError, require
from bitlathe.integrations.generation.decoders import Decoders, windows_of
from bitlathe.integrations.generation.prompts import Prompts, Sources
from bitlathe.integrations.generation.settings import end_tokens, pad_token, policy_of

_LEFT_TO_TRANSFORMERS = (
    *("output_attentions", "output_hidden_states", "return_token_timestamps", "token_healing"),
    *("low_memory", "is_assistant", "assistant_tokenizer", "assistant_early_exit", "use_mtp"),
    "assistant_ensemble_weight",
)
_MODES = {"greedy_search", "sample", "assisted_generation", "beam_search", "beam_sample"}
_KEYWORDS = {"cache", "use_cache", "logits_to_keep", "attention_mask", "position_ids", "input_ids"}
_SOURCE_KEYWORDS = {"encoder_outputs", "decoder_input_ids", "decoder_attention_mask"}
_SOURCE_KEYWORDS |= {"decoder_position_ids", "input_features"}
_UNUSUAL_STEPS = "the model prepares its steps in a way of its own"
_OUTPUTS = {  # by whether it is beam search, and whether there is an encoder
    (False, False): outputs.GenerateDecoderOnlyOutput,
    (False, True): outputs.GenerateEncoderDecoderOutput,
    (True, False): outputs.GenerateBeamDecoderOnlyOutput,
    (True, True): outputs.GenerateBeamEncoderDecoderOutput,
}


def require_served(setting: Callable[[str], Any]) -> None:
    for name in _LEFT_TO_TRANSFORMERS:
        require(not setting(name), f"{name} is set")
    kind = setting("cache_implementation")
    require(kind in (None, "dynamic", "hybrid"), f"it asks for a {kind} cache")
    require(setting("use_cache") is not False, "it asks for no cache")


def require_plain_steps(model: Any, ids: Tensor, keywords: dict[str, Any]) -> None:
    """After the prompt, the model must be given its last token, its position and nothing else.

    A model's own way of preparing a step may add inputs, as prompt tuning does.
    """
    try:
        step = model.prepare_inputs_for_generation(
            ids, next_sequence_length=1, is_first_iteration=False, **keywords
        )
    except Exception as error:  # if the input is to blame, transformers will say so
        raise DeclinedError(_UNUSUAL_STEPS) from error
    name = _unknown_input(model, step)
    require(name is None, f"each step is given {name}")
    ours, theirs = keywords.get("position_ids"), step.get("position_ids")
    keeps_positions = ours is None or theirs is None or theirs[..., -1].equal(ours[..., -1])
    keeps_cache = step.get("cache") is keywords.get("cache")
    keeps_token = _tokens_in(step)[:, -1:].equal(ids[:, -1:])
    require(keeps_positions and keeps_cache and keeps_token, _UNUSUAL_STEPS)


def _unknown_input(model: Any, inputs: dict[str, Any]) -> str | None:
    known = _KEYWORDS | _SOURCE_KEYWORDS if model.config.is_encoder_decoder else _KEYWORDS
    given = (name for name, value in inputs.items() if value is not None and value is not False)
    return next((name for name in given if name not in known), None)


def _tokens_in(inputs: dict[str, Any]) -> Tensor:
    tokens = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    require(tokens is not None, _UNUSUAL_STEPS)
    return cast(Tensor, tokens)


@dataclass(frozen=True)
class Call:
    """All that can decline comes before the first token, and before anything is changed."""

    model: Any
    decoders: Decoders
    options: GenerationOptions
    streamer: Any
    assistant: Any  # its `Decoders`, or None
    has_users_cache: bool

    def run(
        self,
        ids: Tensor,
        logits_processor: list[Any],
        stopping_criteria: list[Any],
        generation_config: Any,
        **keywords: Any,
    ) -> tuple[Any, str]:
        """The output, and a line for `explain`."""
        config, has_encoder = generation_config, bool(self.model.config.is_encoder_decoder)
        # A prompt of embeddings has no tokens, so zeros stand in for them.
        embeddings = None if has_encoder else keywords.get("inputs_embeds")
        tokens = ids if embeddings is None else ids.new_zeros(embeddings.shape[:2])
        if embeddings is None:
            keywords.pop("inputs_embeds", None)
        self._require_plain(tokens, config, keywords)
        self.decoders.require_steady(config.max_length + tokens.shape[1] - ids.shape[1])
        prompts, sources = self._inputs(tokens, config, keywords)
        logits = self._read_by_model(tokens, keywords)
        decoder, graph = self.decoders.open(self.options.format, sources.shape if sources else None)
        if logits is None:
            caches = sources.caches(decoder, graph.hides_source_padding) if sources else None
            sequences = prompts.sequences(decoder, caches)
        else:
            prompts, sequences = prompts.already_read(logits, decoder)
        policy, is_watched = policy_of(config, logits_processor, stopping_criteria)
        is_returned = config.return_dict_in_generate or self.has_users_cache
        job: Sampling | BeamSearch
        if config.num_beams > 1:
            job, note = _beam_search(sequences, ids.numpy().astype(np.int64), policy, config), ""
        else:
            job = Sampling(sequences, ids.numpy().astype(np.int64), policy, self._on_tokens())
            job.reads_padding = is_watched or is_returned
            note = self._speculate(decoder, sequences, config.max_length - ids.shape[1], config)

        if self.streamer is not None:
            self.streamer.put(ids)
        batch = Batch(decoder, [job])
        batch.run()
        if self.streamer is not None:
            self.streamer.end()

        fields = _beam_fields(job, config) if isinstance(job, BeamSearch) else _fields(job)
        if is_returned:
            origins = torch.from_numpy(job.origins) if isinstance(job, BeamSearch) else None
            prompts.export(job.sequences, graph.cache_dtype, origins)
            if sources is not None:
                sources.export(keywords["cache"])
        summary = (
            f"{config.get_generation_mode().value.replace('_', ' ')}, "
            f"{fields['sequences'].shape[1] - ids.shape[1]} tokens in {batch.passes} passes, "
            f"cache in {self.options.format}{note}"
        )
        if not config.return_dict_in_generate:
            return fields["sequences"], summary
        fields |= {"scores": policy.scores, "logits": policy.logits, "cache": keywords["cache"]}
        return _OUTPUTS[isinstance(job, BeamSearch), has_encoder](**fields), summary

    def _require_plain(self, ids: Tensor, config: Any, keywords: dict[str, Any]) -> None:
        require_served(lambda name: getattr(config, name, None))
        mode = config.get_generation_mode().value
        require(mode in _MODES, f"it asks for {mode.replace('_', ' ')}")
        require(self.streamer is None or config.num_beams == 1, "it streams a beam search")
        require(ids.is_cpu and ids.dim() == 2 and ids.numel(), "its prompt is no tokens on the CPU")
        require(keywords.get("cache") is not None, "it has no cache")
        require_plain_steps(self.model, ids, keywords)

    def _read_by_model(self, ids: Tensor, keywords: dict[str, Any]) -> Tensor | None:
        """Our graph takes only tokens. A prompt with more, such as a picture, is read eagerly.

        Returns its logits, or None if it is left to our graph.
        """
        model = self.model
        first = model.prepare_inputs_for_generation(ids, is_first_iteration=True, **keywords)
        require(first.get("cache") is keywords["cache"], _UNUSUAL_STEPS)
        if (name := _unknown_input(model, first)) is None:
            require(_tokens_in(first).equal(ids), _UNUSUAL_STEPS)
            return None
        require(not model.config.is_encoder_decoder, f"it is given {name}")
        require(not self.has_users_cache, f"it is given both {name} and a cache")
        logits: Tensor = type(model).forward(model, **first, return_dict=True).logits
        require(keywords["cache"].get_seq_length() == ids.shape[1], _UNUSUAL_STEPS)
        return logits

    def _inputs(
        self, ids: Tensor, config: Any, keywords: dict[str, Any]
    ) -> tuple[Prompts, Sources | None]:
        cache, prefix, sources = keywords["cache"], "", None
        if self.model.config.is_encoder_decoder:
            is_paired = type(cache) is transformers.EncoderDecoderCache
            require(is_paired and not any(cache.is_updated.values()), "it continues a cache")
            windows_of(cache.cross_attention_cache)
            cache, prefix = cache.self_attention_cache, "decoder_"
        windows_of(cache)
        mask, positions = (keywords.get(prefix + x) for x in ("attention_mask", "position_ids"))
        prompts = Prompts.of(ids, mask, positions, cache)
        if prefix:
            repeats = max(config.num_beams, config.num_return_sequences)
            sources = Sources(self.model, ids, keywords, repeats)
        return prompts, sources

    def _on_tokens(self) -> Callable[[Array], None] | None:
        streamer = self.streamer
        return None if streamer is None else lambda tokens: streamer.put(torch.from_numpy(tokens))

    def _speculate(self, decoder: Decoder, rows: list[Sequence], tokens: int, config: Any) -> str:
        """Give a lone sequence a drafter. In a batch, every row would wait for the unluckiest."""
        architecture, is_asked = decoder.architecture, config.prompt_lookup_num_tokens
        if len(rows) > 1 or not (self.options.speculate or is_asked or self.assistant):
            return ""
        if not architecture.is_exact:
            return ", no drafts: an operator's rounding depends on the number of rows"
        drafter: Drafter = Lookup(architecture.experience)
        note, (sequence,) = ", drafts by lookup", rows
        if self.assistant is not None:
            try:
                drafter, note = self._assistant(), ", drafts by the assistant"
            except DeclinedError as declined:
                note += f" and not by the assistant: {declined}"
        last = len(sequence.tokens) + tokens - 1  # the last token is never read
        sequence.drafter, sequence.limit = drafter, min(last, architecture.context or last)
        return note

    def _assistant(self) -> Assistant:
        theirs, ours = (x.model.config for x in (self.assistant, self.decoders))
        require(not theirs.is_encoder_decoder and not ours.is_encoder_decoder, "it has an encoder")
        sizes = {config.get_text_config().vocab_size for config in (theirs, ours)}
        require(len(sizes) == 1, "it has another vocabulary")
        return Assistant(self.assistant.open(self.options.format)[0])


def _beam_search(sequences: list[Sequence], ids: Array, policy: Policy, config: Any) -> BeamSearch:
    beams, early = config.num_beams, config.early_stopping
    continuations = beams * max(2, 1 + len(end_tokens(config)))  # enough that do not end
    settings = BeamSettings(beams, continuations, config.max_length, config.length_penalty, early)
    return BeamSearch(sequences, ids, policy, settings)


def _fields(job: Sampling) -> dict[str, Any]:
    return {"sequences": torch.from_numpy(job.ids)}


def _beam_fields(job: BeamSearch, config: Any) -> dict[str, Any]:
    best, ends = job.best(config.num_return_sequences), end_tokens(config)
    fill = (pad_token(config) or ends[0]) if ends else -1

    def padded(rows: list[Array], value: int) -> Tensor:
        tensors = list(map(torch.from_numpy, rows))
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

    scores = torch.tensor([each.score for each in best], dtype=torch.float32)
    return {
        "sequences": padded([each.ids for each in best], fill),
        "beam_indices": padded([each.parents for each in best], -1),
        "sequences_scores": scores if config.output_scores else None,
    }
