"""`bitlathe generate`"""

from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import torch
import typer

import bitlathe as bl
from bitlathe.cli import options, output, request_options, sampling_options
from bitlathe.cli.request import Request
from bitlathe.graph.saved import store
from bitlathe.graph.saved.keys import key_of
from bitlathe.integrations.extras import require
from bitlathe.integrations.pretrained import Pretrained
from bitlathe.integrations.source import Source
from bitlathe.serving.settings import Settings

_Compile = Annotated[
    bool | None,
    typer.Option(
        "--compile/--no-compile",
        help="Trace the model first, then run faster. The default once a plan is saved.",
    ),
]


def run(
    model: options.Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to answer or continue.")],
    max_new_tokens: sampling_options.MaxNewTokens = 256,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
    compiled: _Compile = None,
    *,
    sampling: sampling_options.Sampling,
    request: request_options.Basic,
    threads: options.Threads = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Stream a language model's answer. A float model is quantized first."""
    if not prompt:
        raise ValueError("the prompt is empty")
    subject = load_writing_model(model, request, trust_remote_code)
    ids = _encode(subject.tokenizer, prompt, raw)
    length = ids.shape[1]
    start = length if subject.is_causal else 1  # a separate decoder begins with one token
    room = subject.at_most_context(start + max_new_tokens) - start
    if room < 1 or subject.at_most_context(length) < length:
        context = subject.at_most_context(length)
        raise ValueError(f"the prompt has {length} tokens, which fills the context of {context}")

    is_saved = store.read(_receipt(model, request, subject)) is not None
    if compiled or (compiled is None and is_saved):
        bl.compile(subject.model)
        if not is_saved:
            with output.step("Tracing the model"):
                _trace(subject.model, ids)
            note_saved_plan(model, request, subject)
    if sampling.seed is not None:
        torch.manual_seed(sampling.seed)
    streamer = _timed_streamer(subject.tokenizer)
    written = subject.model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=room,
        num_beams=1,  # a beam search cannot stream
        streamer=streamer,
        **_keywords(sampling),
    )
    output.note(output.token_rate(written.shape[1] - start, perf_counter() - streamer.started))


def load_writing_model(model: str, request: Request, trust_remote_code: bool) -> Pretrained:
    subject = request.load_quantized(Source.find(model, trust_remote_code))
    if not subject.writes_text:
        raise ValueError(f"{model} is a {type(subject.model).__name__}, which cannot continue text")
    if subject.tokenizer is None:
        raise ValueError(f"{model} has no tokenizer to read the prompt with")
    return subject


def note_saved_plan(model: str, request: Request, subject: Pretrained) -> None:
    """From now on, `generate` compiles this model by default."""
    store.write(_receipt(model, request, subject), "")


def _receipt(model: str, request: Request, subject: Pretrained) -> str:
    """A key that is quicker to work out than the plan's own. A wrong guess costs only time."""
    place = str(Path(model).resolve()) if Path(model).exists() else model
    return key_of([], "generate", place, repr(request), subject.model.config.to_json_string())


def _timed_streamer(tokenizer: Any) -> Any:
    """It is given the prompt once the plan is ready, so the rate leaves that wait out."""

    class Streamer(require("transformers", "hf").TextStreamer):  # type: ignore[misc]
        started = 0.0

        def put(self, tokens: torch.Tensor) -> None:
            self.started = self.started or perf_counter()
            super().put(tokens)

    return Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)


def _keywords(sampling: Settings) -> dict[str, Any]:
    drawing = ("temperature", "top_k", "top_p", "min_p") if sampling.temperature else ()
    given = {name: getattr(sampling, name) for name in (*drawing, "repetition_penalty")}
    return {"do_sample": bool(drawing)} | {name: x for name, x in given.items() if x is not None}


def _trace(model: Any, ids: torch.Tensor) -> None:
    """A few tokens, so that the answer itself never waits."""
    start = ids[:, :1].repeat(1, 2) if not model.config.is_encoder_decoder else ids
    settings = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False, "num_beams": 1}
    model.generate(start, attention_mask=torch.ones_like(start), **settings)


def _encode(tokenizer: Any, prompt: str, raw: bool) -> torch.Tensor:
    if tokenizer.chat_template and not raw:
        chat = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    else:
        encoded = tokenizer(prompt)
    if not encoded["input_ids"]:
        raise ValueError("the prompt holds no tokens")
    return torch.tensor([encoded["input_ids"]])
