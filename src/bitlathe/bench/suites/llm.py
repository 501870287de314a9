"""A causal language model in plain transformers: size, decode, prefill and KL from f32."""

from collections.abc import Iterator
from functools import partial

import bitlathe as bl
from bitlathe.bench import language, peers
from bitlathe.bench.accuracy import scores
from bitlathe.bench.results import MEGABYTES, TOKENS_PER_SECOND, Result, against_first
from bitlathe.bench.suites import SCHEMES, Options

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 512


def run(options: Options) -> Iterator[Result]:
    subject, title = options.float_model(MODEL), options.model or MODEL
    if not subject.is_causal:
        raise ValueError(f"the llm suite needs a causal language model; {title} is not one")
    ours = {f"bitlathe {scheme}": bl.quantize(subject.twin().model, scheme) for scheme in SCHEMES}
    others, skipped = peers.recruit(
        {"quantize_dynamic": partial(peers.quantize_dynamic, subject.model)}
    )
    models = {"torch f32": subject.model, **others, **ours}

    sizes = {name: peers.size_in_bytes(model) for name, model in models.items()}
    batches = [ids[None] for ids in language.windows(subject, None, TOKENS)]
    figures = {name: score.figures() for name, score in scores(models, batches).items()}
    yield against_first(f"{title}, size", MEGABYTES, sizes, figures, skipped)

    prompt = language.prompt(subject)
    divergences = {name: {"kl": figures[name]["kl"]} for name in models}
    for work, measure, seconds in (
        ("decode inside generate()", language.decode_rates, 6),
        (f"prefill of {prompt.numel()} tokens", language.prefill_rates, 3),
    ):
        rates = measure(models, prompt, seconds * options.patience)
        yield against_first(work, TOKENS_PER_SECOND, rates, divergences)
