"""`bitlathe chat`"""

import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from time import perf_counter
from typing import TYPE_CHECKING, Annotated

import typer

import bitlathe as bl
from bitlathe.cli import options, output, request_options, sampling_options
from bitlathe.cli.generate import load_writing_model, note_saved_plan
from bitlathe.compat.collector import spare_existing_objects
from bitlathe.serving.answer import Answer

if TYPE_CHECKING:
    from bitlathe.serving.writer import Writer

Message = dict[str, str]


def run(
    model: options.Model,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What the model is told before all else.")
    ] = None,
    max_new_tokens: sampling_options.MaxNewTokens = 1024,
    compiled: options.Compile = True,
    *,
    sampling: sampling_options.Sampling,
    request: request_options.Basic,
    threads: options.Threads = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Talk with a language model, a line for each turn. Ctrl-C stops an answer, Ctrl-D the chat."""
    subject = load_writing_model(model, request, trust_remote_code)
    if not subject.tokenizer.chat_template:
        raise ValueError(f"{model} has no chat template; `bitlathe generate` can continue text")
    from bitlathe.serving.writer import TooLongError, Writer  # it imports transformers

    with output.step("Preparing the model"):
        if compiled:
            bl.compile(subject.model)
        writer = Writer(subject, options.MOST_TOKENS)
        writer.warm_up()
    if compiled:
        note_saved_plan(model, request, subject)
    spare_existing_objects()
    opening = [] if system is None else [{"role": "system", "content": system}]
    history: list[Message] = []
    for line in _lines():
        turns = [*history, {"role": "user", "content": line}]
        try:
            turns, prompt = _fitting(writer, opening, turns, max_new_tokens)
            answer = Answer(prompt, writer.room_after(prompt, max_new_tokens), sampling)
        except TooLongError as error:
            if not sys.stdin.isatty():
                raise
            output.note(f"error: {error}")
            continue
        if len(turns) <= len(history):
            output.note("The context is full, so the oldest turns are forgotten")
        _write(writer, answer)
        history = [*turns, {"role": "assistant", "content": answer.text}]


def _fitting(
    writer: "Writer", opening: list[Message], turns: list[Message], most_tokens: int
) -> tuple[list[Message], list[int]]:
    """The turns that leave room for an answer, and their prompt.

    Dropping one means reading all the others again, so half of the context is cleared at once.
    """
    prompt, most = writer.chat_prompt(opening + turns), writer.context
    if len(prompt) > most - min(most_tokens, most // 4):
        while len(prompt) > most // 2 and len(turns) > 1:
            turns = turns[2:]
            prompt = writer.chat_prompt(opening + turns)
    return turns, prompt


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        for number, line in enumerate(sys.stdin.buffer, start=1):
            try:
                text = line.decode("utf-8-sig").strip()
            except UnicodeDecodeError:
                raise ValueError(f"line {number} of the input is not UTF-8") from None
            yield from [text] * bool(text)
        return
    with suppress(ImportError):
        import readline  # noqa: F401  # gives `input` editing and a history
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if text := input("> ").strip():
                yield text
    print()


def _write(writer: "Writer", answer: Answer) -> None:
    """Ctrl-C only marks the answer, so that what has been read stays in the cache."""
    answer.on_text = lambda text: print(text, end="", flush=True)
    usual = signal.signal(signal.SIGINT, lambda *_: setattr(answer, "is_cancelled", True))
    started = perf_counter()
    try:
        writer.submit(answer)
        while writer.is_busy:
            writer.step()
    finally:
        signal.signal(signal.SIGINT, usual)
    if answer.error is not None:
        raise answer.error
    print(flush=True)
    output.note(output.token_rate(len(answer.tokens), perf_counter() - started))
