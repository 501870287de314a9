"""Pauses, rates and endurance of a checkpoint of a chat model, with a real server on loopback.

    python scripts/measure_serving.py CHECKPOINT [library] [chat] [server] [clients] [mixed]

library, chat, server  the pause on each new kind of request, after the first answer: how much
                       longer it takes than the next one of that kind, on another text
clients                tokens/s of one streaming client over `generate()`, and of four over one
mixed                  1,000 requests from 16 clients, some malformed and some abandoned
"""

import argparse
import random
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count
from statistics import median
from time import perf_counter
from typing import Any

import openai
import psutil
import torch
import transformers

import bitlathe as bl

# Both counts are prime, so that no client keeps getting one topic, and so better drafts.
PEOPLE = "baker", "sailor", "robot", "nurse", "fox", "pilot", "queen", "miner", "poet", "spy", "cat"
PLACES = "desert", "harbour", "library", "forest", "factory", "cave", "market"
STORY_TOKENS, ROUNDS = 96, 5
SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.1}
_numbers = count()


def text(words: int = 8) -> str:
    """No two start alike, so none is found in a cache."""
    chooser = random.Random(number := next(_numbers))
    return " ".join([str(number), *chooser.choices(PEOPLE + PLACES, k=words)])


def story() -> list[Any]:
    number = next(_numbers)
    topic = f"a {PEOPLE[number % len(PEOPLE)]} in a {PLACES[number % len(PLACES)]}"
    return [{"role": "user", "content": f"Write a long story about {topic}."}]


def seconds_of(work: Callable[[], object]) -> float:
    started = perf_counter()
    work()
    return perf_counter() - started


def show_pauses(label: str, kinds: dict[str, Callable[[], object]]) -> None:
    """The first kind gives the first answer."""
    (_, opening), *others = kinds.items()
    opening()
    pauses = {}
    for kind, request in others:
        first, second = seconds_of(request), seconds_of(request)
        pauses[kind] = first - second
        print(f"  {kind}: {first:.2f} s, then {second:.2f}", flush=True)
    longest = max(pauses, key=pauses.__getitem__)
    print(f"{label}: the longest pause is {pauses[longest]:.2f} s, on {longest}")


def library(folder: str) -> None:
    model = bl.compile(bl.load(folder))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def ask(*lengths: int, side: str = "left", **options: Any) -> Any:
        texts = list(map(text, lengths))
        inputs = tokenizer(texts, return_tensors="pt", padding=True, padding_side=side)
        return model.generate(**inputs, max_new_tokens=4, **options)

    def continued() -> None:
        first = ask(8, return_dict_in_generate=True)
        ids = torch.cat([first.sequences, torch.tensor([tokenizer.encode(text())])], 1)
        model.generate(
            ids, attention_mask=torch.ones_like(ids), cache=first.cache, max_new_tokens=4
        )

    kinds: dict[str, Callable[[], object]] = {
        f"{n} words": partial(ask, n) for n in (8, 0, 50, 600)
    }
    kinds |= {"a batch": partial(ask, 8, 8), "a padded batch": partial(ask, *range(1, 18, 2))}
    kinds |= {name: partial(ask, 8, do_sample=True, **{name: x}) for name, x in SAMPLING.items()}
    kinds |= {
        "right padding": partial(ask, 3, 8, side="right"),
        "a continued conversation": continued,
        "stop strings": lambda: ask(8, stop_strings=[text(1)], tokenizer=tokenizer),
        "beams": partial(ask, 8, num_beams=4),
        "several samples": partial(ask, 8, do_sample=True, num_return_sequences=3),
        "no_repeat_ngram_size": partial(ask, 8, no_repeat_ngram_size=2),
        "prompt lookup": partial(ask, 8, prompt_lookup_num_tokens=5),
        "scores": partial(ask, 8, return_dict_in_generate=True, output_scores=True),
    }
    show_pauses("library", kinds)


def started(*arguments: str) -> "subprocess.Popen[str]":
    command, pipe = [sys.executable, "-m", "bitlathe", *arguments], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=subprocess.DEVNULL, stderr=pipe, text=True)


def wait_for(pattern: str, process: "subprocess.Popen[str]") -> str:
    for line in process.stderr or ():
        if found := re.search(pattern, line):
            return found[0]
    sys.exit("the process has ended")


def chat(folder: str) -> None:
    options = (f"--{name.replace('_', '-')}={value}" for name, value in SAMPLING.items())
    with started("chat", folder, "-n", "4", *options) as process:

        def ask(words: int) -> None:
            print(text(words), file=process.stdin, flush=True)
            wait_for("tokens/s", process)

        show_pauses("chat", {f"{n} words": partial(ask, n) for n in (8, 0, 50, 600)})
        process.communicate()


@contextmanager
def serving(folder: str) -> Iterator[tuple[Callable[..., Any], psutil.Process]]:
    """The function that asks it for a chat completion, and its process."""
    with started("serve", folder, "--port", "0") as process:
        try:
            address = wait_for(r"http://\S+", process)
            with openai.OpenAI(base_url=f"{address}/v1", api_key="-", max_retries=0) as client:
                create = partial(client.chat.completions.create, model=folder)
                yield create, psutil.Process(process.pid)
        finally:
            process.terminate()


def server(folder: str) -> None:
    with serving(folder) as (create, _), ThreadPoolExecutor(9) as pool:

        def ask(words: int, *earlier: Any, **options: Any) -> list[Any]:
            messages = [*earlier, {"role": "user", "content": text(words)}]
            return [
                *messages,
                create(messages=messages, max_tokens=4, extra_body=options).choices[0].message,
            ]

        kinds: dict[str, Callable[[], object]]
        kinds = {f"{n} words": partial(ask, n) for n in (8, 0, 50, 600)}
        options = SAMPLING | {"presence_penalty": 1, "logit_bias": {5: 1}, "stop": "END", "n": 3}
        for name, value in options.items():
            kinds[name] = partial(ask, 8, **{"temperature": 1, name: value})
        kinds |= {
            "a continued conversation": lambda: ask(8, *ask(8)),
            "a stream": lambda: list(create(messages=story(), max_tokens=4, stream=True)),
            "nine at once": lambda: list(pool.map(ask, range(1, 18, 2))),
        }
        show_pauses("server", kinds)


def clients(folder: str) -> None:
    """Each writes another story greedily. Rates are of whole requests, with their prompts."""
    model = bl.compile(bl.load(folder))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    endless = {str(tokenizer.eos_token_id): -100}

    def directly(messages: list[Any]) -> None:
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        tokenizer.decode(
            model.generate(**inputs, min_new_tokens=STORY_TOKENS, max_new_tokens=STORY_TOKENS)
        )

    with serving(folder) as (create, _), ThreadPoolExecutor(4) as pool:
        stream = partial(create, max_tokens=STORY_TOKENS, logit_bias=endless, stream=True)

        def served(*chats: list[Any]) -> None:
            list(pool.map(lambda messages: list(stream(messages=messages)), chats))

        def rate(write: Callable[..., None], *chats: list[Any]) -> float:
            return len(chats) * STORY_TOKENS / seconds_of(partial(write, *chats))

        # Both learn their drafts from the same stories. The first waits for the plan.
        stories = [story() for _ in range(ROUNDS + 1)]
        _, *pairs = [(rate(directly, each), rate(served, each)) for each in stories]
        gains = [
            rate(served, *(story() for _ in range(4))) / rate(served, story())
            for _ in range(ROUNDS)
        ]
    print(
        f"generate(): {median(own for own, _ in pairs):.0f} tokens/s; "
        f"one client over it: {median(one / own for own, one in pairs):.2f}; "
        f"four over one: {median(gains):.2f}"
    )


def mixed(folder: str) -> None:
    """Each answer must be the one that its request got from the idle server."""
    requests = [
        {
            "messages": [{"role": "user", "content": text(n)}],
            "max_tokens": 2 + n % 9,
            "seed": n,
            "temperature": n % 2,
        }
        for n in range(80)
    ]
    with serving(folder) as (create, process), ThreadPoolExecutor(16) as pool:
        expected = [create(**request).choices[0].message.content for request in requests]

        def client(seed: int) -> str:
            chooser = random.Random(seed)
            number = chooser.randrange(len(requests))
            kind = chooser.choice(["whole"] * 4 + ["streamed"] * 4 + ["malformed", "abandoned"])
            if kind == "whole":
                answer = create(**requests[number]).choices[0].message.content
            elif kind == "streamed":
                chunks = create(**requests[number], stream=True)
                answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            elif kind == "abandoned":
                with create(messages=story(), stream=True) as chunks:
                    next(chunks), next(chunks)
                return kind
            else:
                try:
                    create(**requests[number] | chooser.choice([{"messages": 5}, {"top_p": 7}]))
                except openai.BadRequestError:
                    return kind
                return "WRONG"
            return kind if answer == expected[number] else "WRONG"

        outcomes, sizes = Counter[str](), []
        for start in range(0, 1000, 200):
            outcomes.update(pool.map(client, range(start, start + 200)))
            sizes.append(round(process.memory_info().rss / 1e6))
    print(f"{dict(outcomes)}; the server's MB after each 200: {sizes}")


def main() -> None:
    parts = {part.__name__: part for part in (library, chat, server, clients, mixed)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("checkpoint")
    parser.add_argument("parts", nargs="*", default=list(parts))
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for name in options.parts:
        parts[name](options.checkpoint)


if __name__ == "__main__":
    main()
