"""`generate()` on chat prompts beside llama.cpp, and Whisper beside CTranslate2."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

import bitlathe as bl
from bitlathe.bench import language, llama_cpp, real_samples
from bitlathe.bench.peers import Unavailable
from bitlathe.bench.results import MILLISECONDS, TOKENS_PER_SECOND, Result, against_first
from bitlathe.bench.samples import token_ids
from bitlathe.bench.suites import Options
from bitlathe.bench.timing import interleave, median_seconds
from bitlathe.integrations import pretrained
from bitlathe.integrations.extras import MissingExtra, require
from bitlathe.integrations.pretrained import Pretrained
from bitlathe.integrations.source import Source

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-base")
WRITTEN, COPIED, CONTEXT, TRANSCRIBED = 96, 160, 3000, 40  # tokens
_TOPICS = (
    "a lighthouse keeper who finds a letter",
    "a robot that learns to cook",
    "two sisters lost in a desert",
)
_SAMPLED = {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}


def run(options: Options) -> Iterator[Result]:
    for name in [options.model] if options.model else MODELS:
        source = Source.find(name)
        source.require_float()
        subject = pretrained.load(source)
        is_whisper = subject.model.config.model_type == "whisper"
        if not (is_whisper or (subject.is_causal and subject.tokenizer)):
            raise ValueError(f"{name} is neither Whisper nor a language model with a tokenizer")
        ours = subject.twin()
        bl.compile(bl.quantize(ours.model))
        if is_whisper:
            yield from transcription(name, ours, 5 * options.patience)
            continue
        with ExitStack() as stack:
            peer, skipped = None, {}
            try:
                peer = stack.enter_context(llama_cpp.opened(subject.model, "Q8_0"))["Q8_0"]
            except Unavailable as reason:
                skipped["llama.cpp"] = str(reason)
            with options.step(f"Tracing {name}"):
                language.decode_rate(ours.model, _chat(ours, "Hello"), 3)
            yield from writing(name, ours, peer, skipped, 10 * options.patience)
        yield from scaling(name, ours, 5 * options.patience)


def writing(
    name: str, ours: Pretrained, peer: Any, skipped: dict[str, str], seconds: float
) -> Iterator[Result]:
    stories = [_chat(ours, f"Write a story about {topic}.") for topic in _TOPICS]
    text = ours.tokenizer.decode(token_ids(ours, None, COPIED)[0])
    copying = [_chat(ours, f"Repeat the following text exactly, word for word.\n\n{text}")]
    stops = {"stop_strings": ["THE END", "\nUser:"], "tokenizer": ours.tokenizer}
    ways: dict[str, dict[str, Any]] = {"greedy": {}, "greedy, no drafts": {"speculate": False}}
    more = {"top-p and a penalty": _SAMPLED, "greedy, stop strings": stops}
    for work, prompts, tokens, own in (
        ("writing a story", stories, WRITTEN, ways | more),
        (f"copying {COPIED} tokens", copying, COPIED, ways),
    ):
        rates: dict[str, Callable[[Tensor, int], float]] = {}
        if peer is not None:
            rates["llama.cpp Q8_0, greedy"] = lambda *x: llama_cpp.generation_rates(peer, *x)[1]
        rates |= {f"bitlathe {way}": partial(_rate, ours.model, **own[way]) for way in own}
        samplers = {label: _in_turn(rate, prompts, tokens) for label, rate in rates.items()}
        found = interleave(samplers, seconds)
        yield against_first(f"{name}, {work}", TOKENS_PER_SECOND, found, skipped=skipped)


def scaling(name: str, ours: Pretrained, seconds: float) -> Iterator[Result]:
    """With the context, and with the batch. Both without drafts, whose luck would blur them."""
    tokens, text = WRITTEN // 3, token_ids(ours, None, CONTEXT)
    rate = partial(_rate, ours.model, tokens=tokens, speculate=False)
    long = text.repeat(1, CONTEXT)[:, : ours.at_most_context(CONTEXT + tokens) - tokens]
    prompts = {f"after {ids.shape[1]} tokens": ids for ids in (long[:, :32], long)}
    found = interleave({x: partial(rate, ids, **_SAMPLED) for x, ids in prompts.items()}, seconds)
    yield against_first(f"{name}, sampling", TOKENS_PER_SECOND, found)
    batches = {f"batch of {n}": text.repeat(1, 32)[0, : 4 * n].view(n, 4) for n in (1, 4, 8, 16)}
    found = interleave({label: partial(rate, ids) for label, ids in batches.items()}, seconds)
    yield against_first(f"{name}, all rows together", TOKENS_PER_SECOND, found)


def transcription(name: str, ours: Pretrained, seconds: float) -> Iterator[Result]:
    """Of 30 seconds of speech, with the encoder. Neither side may end the text early."""
    sound = real_samples.speech(ours)[0]["input_features"]
    lengths = {"min_new_tokens": TRANSCRIBED, "max_new_tokens": TRANSCRIBED}

    def transcribe(beams: int) -> None:
        _forget(ours.model)
        ours.model.generate(sound, language="en", num_beams=beams, **lengths)

    works: dict[str, Callable[[int], None]] = {"bitlathe int8": transcribe}
    skipped = {}
    try:
        works = {"CTranslate2 int8": _ctranslate2(name, ours.tokenizer, sound), **works}
    except MissingExtra as reason:
        skipped["CTranslate2"] = str(reason)
    for way, beams in (("greedy", 1), ("five beams", 5)):
        found = median_seconds({x: partial(works[x], beams) for x in works}, seconds, settle=True)
        yield against_first(f"{name}, {way}", MILLISECONDS, found, skipped=skipped)


def _ctranslate2(name: str, tokenizer: Any, sound: Tensor) -> Callable[[int], None]:
    library = require("ctranslate2", "bench")
    with TemporaryDirectory() as folder:
        library.converters.TransformersConverter(name).convert(folder, None, "int8", force=True)
        model = library.models.Whisper(folder, intra_threads=torch.get_num_threads())
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    features, banned = library.StorageView.from_array(sound.numpy()), [-1, tokenizer.eos_token_id]

    def transcribe(beams: int) -> None:
        options = {"max_length": 2 * TRANSCRIBED, "suppress_tokens": banned}  # it writes half
        model.generate(features, [prompt], beam_size=beams, **options)

    return transcribe


def _chat(subject: Pretrained, text: str) -> Tensor:
    tokenizer = subject.tokenizer
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return torch.tensor([tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template)])


def _in_turn(
    rate: Callable[[Tensor, int], float], prompts: list[Tensor], tokens: int
) -> Callable[[], float]:
    each = cycle(prompts)
    return lambda: rate(next(each), tokens)


def _forget(model: Any) -> None:
    """A model that has answered a prompt before would draft its whole answer from memory."""
    model.generate.decoders.forget_choices()


def _rate(model: Any, ids: Tensor, tokens: int, speculate: bool = True, **options: Any) -> float:
    """Tokens per second, over all rows, from the first new token to the last."""
    _forget(bl.compile(model, speculate=speculate))
    return len(ids) * language.generation_rates(model, ids, tokens, **options)[1]
