"""`bitlathe serve` as a real process on loopback, with OpenAI's own client."""

import http.client
import json
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch

import bitlathe as bl
from support import THOROUGH
from support.tiny_llama import byte_tokenizer, tiny_llama

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of completions

KEY, HELLO = "sesame", [{"role": "user", "content": "Hello"}]
ENDLESS = {"logit_bias": {"256": -100}, "max_tokens": 30_000, "temperature": 1.0}


class Server:
    def __init__(self, folder):
        self.folder = str(folder)
        limits = ["--slots", "3", "--queue", "13", "--context", "32000", "--threads", "1"]
        command = ["-m", "bitlathe", "serve", self.folder, "--port", "0", "--api-key", KEY, *limits]
        self.process = subprocess.Popen(
            [sys.executable, *command], stderr=subprocess.PIPE, text=True
        )
        lines = []
        while not (ready := re.search(r"http://127.0.0.1:(\d+)", "".join(lines))):
            lines.append(self.process.stderr.readline())
            assert lines[-1], lines
        self.port = int(ready[1])
        self.client = openai.OpenAI(base_url=f"{ready[0]}/v1", api_key=KEY, max_retries=0)

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(model=self.folder, messages=messages, **options)

    def complete(self, prompt, **options):
        return self.client.completions.create(model=self.folder, prompt=prompt, **options)

    def send(self, path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        usual = {"content-type": "application/json", "authorization": f"Bearer {KEY}"}
        body = body if isinstance(body, bytes | None) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, body, usual | headers)
        return connection

    def raw(self, *request, **headers):
        connection = self.send(*request, **headers)
        response = connection.getresponse()
        result = response.status, json.load(response)
        connection.close()
        return result


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    model = tiny_llama(max_position_embeddings=32_000, initializer_range=0.1).eval()
    bl.save(bl.quantize(model, bl.Scheme("int8", matmul="int16")), folder)
    byte_tokenizer().save_pretrained(folder)
    started = Server(folder)
    yield started
    started.process.kill()
    started.process.communicate()


def test_chat_gives_what_generate_does_streamed_or_not(server):
    tokenizer = byte_tokenizer()
    ids = torch.tensor([tokenizer.encode("Q: Hello A:")])
    expected = tokenizer.decode(bl.load(server.folder).generate(ids, max_new_tokens=20)[0, 11:])
    whole = server.chat(max_tokens=20)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        expected,
        "length",
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (11, 20)

    parts = [{"role": "user", "content": [{"type": "text", "text": x} for x in ("Hel", "lo")]}]
    options = {"max_completion_tokens": 20, "stream_options": {"include_usage": True}}
    *chunks, usage = server.chat(parts, stream=True, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert chunks[0].choices[0].delta.role == "assistant" and len(chunks) > 5
    assert chunks[-1].choices[0].finish_reason == "length"
    assert usage.usage.prompt_tokens_details.cached_tokens == 10


def test_completions_with_stops_choices_and_seeds(server):
    letters = {str(token): 100 for token in byte_tokenizer().encode("abcdefgh")}
    options = {"logit_bias": letters, "temperature": 1.5, "seed": 3, "max_tokens": 24}
    first, second = (choice.text for choice in server.complete("Once", n=2, **options).choices)
    assert first != second and re.fullmatch("[a-h]{24}", first)
    stop, expected = first[10:13], first[: first.index(first[10:13])]
    (stopped,) = server.complete("Once", stop=stop, **options).choices
    assert (stopped.text, stopped.finish_reason) == (expected, "stop")
    chunks = server.complete(byte_tokenizer().encode("Once"), stop=[stop], stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def test_models_and_health(server):
    assert [model.id for model in server.client.models.list()] == [server.folder]
    assert server.raw("/health", authorization="") == (200, {"status": "ok"})


PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "words"),
    [
        ("models", None, {"authorization": "Bearer wrong"}, 401, "API key"),
        ("completions", {"prompt": "a", "model": "another"}, {}, 404, "only the model"),
        ("embeddings", {"input": "a"}, {}, 404, "serves /v1/chat/completions"),
        ("completions", b"{", {}, 400, "Invalid JSON"),
        ("completions", b"", {"content-length": str(1 << 30)}, 413, "larger than 2 MiB"),
        ("completions", {"prompt": "a"}, {"content-type": "text/plain"}, 415, "application/json"),
        ("completions", {"prompt": "a" * 32_000}, {}, 400, "fills the context of 32000"),
        ("completions", {"prompt": ""}, {}, 400, "no tokens"),
        ("completions", {"prompt": [5, 257]}, {}, 400, "outside the vocabulary"),
        ("completions", {"prompt": "a", "logit_bias": {"-1": 1}}, {}, 400, "outside the vocab"),
        ("completions", {"prompt": "a", "temperature": -1}, {}, 400, "temperature"),
        ("completions", {"prompt": "a", "logprobs": 0}, {}, 400, "logprobs"),
        ("completions", {"prompt": ["a", "b"], "n": 9}, {}, 400, "at most 16 choices"),
        ("chat/completions", {"messages": []}, {}, 400, "messages"),
        ("chat/completions", {"messages": PICTURE}, {}, 400, "should be 'text'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_have_openais_shape(server, path, body, headers, status, words):
    found, refusal = server.raw(f"/v1/{path}", body, **headers)
    assert found == status and words in refusal["error"]["message"]
    assert refusal["error"].keys() == {"message", "type", "param", "code"}


def until_there_is_room(request):
    """The server learns of a closed connection a moment later."""
    for _ in range(2000):
        try:
            return request()
        except openai.RateLimitError:
            pass
    raise AssertionError("the slots were never freed")


def test_a_full_queue_refuses_and_clients_that_leave_free_it(server):
    with server.chat(n=16, stream=True, **ENDLESS), pytest.raises(openai.RateLimitError):
        server.chat(max_tokens=1)
    assert len(until_there_is_room(lambda: server.chat(n=16, max_tokens=1)).choices) == 16


def test_no_answer_is_lost_or_mixed_up_among_bad_and_abandoned_requests(server):
    def ask(number):
        options = {"max_tokens": 3 + number, "seed": number, "temperature": 1.0}
        return until_there_is_room(
            lambda: server.complete(f"{number} " * (1 + 5 * number), **options)
        )

    expected = [ask(number).choices[0].text for number in range(10)]

    def client(kind):
        if kind < 10:
            assert ask(kind).choices[0].text == expected[kind]
        elif kind == 10:
            assert server.raw("/v1/completions", b'{"prompt": [')[0] == 400
        else:
            server.send("/v1/completions", {"prompt": "a", "stream": kind == 11, **ENDLESS}).close()

    kinds, memory = random.Random(0).choices(range(13), k=1000 if THOROUGH else 60), []
    with ThreadPoolExecutor(16) as pool:
        for half in (kinds[::2], kinds[1::2]):
            list(pool.map(client, half))
            memory.append(psutil.Process(server.process.pid).memory_info().rss)
    assert memory[1] - memory[0] < 20 << 20
    assert until_there_is_room(lambda: server.chat(n=16, max_tokens=1))


def test_sigterm_lets_a_running_answer_finish(server):
    chunks = server.chat(stream=True, **ENDLESS | {"max_tokens": 400})
    next(chunks)
    server.process.send_signal(signal.SIGTERM)
    assert list(chunks)[-1].choices[0].finish_reason == "length"
    assert server.process.wait(60) == 0 and server.process.stderr.read() == ""
