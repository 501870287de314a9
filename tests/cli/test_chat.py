import os
import signal
import socket

import pytest
import torch
from typer.testing import CliRunner

import bitlathe as bl
from bitlathe.cli import app
from bitlathe.serving.answer import Answer
from support.tiny_llama import byte_tokenizer

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"


@pytest.fixture(scope="module")
def talker(tmp_path_factory, make_llama):
    """It writes only letters, so that its text encodes to the tokens that it wrote."""
    folder, tokenizer, model = tmp_path_factory.mktemp("talker"), byte_tokenizer(), make_llama()
    tokenizer.chat_template = TEMPLATE
    with torch.no_grad():
        model.lm_head.weight[:64] = model.lm_head.weight[90:] = 0
    bl.save(bl.quantize(model.eval(), bl.Scheme("int8", matmul="int16")), folder)
    tokenizer.save_pretrained(folder)
    return folder


def chat(folder, text, *options):
    return CliRunner().invoke(app, ["chat", str(folder), "-n", "5", *options], input=text)


def test_each_turn_reads_only_what_is_new(talker, tokenizer, monkeypatch):
    ended = []
    monkeypatch.setattr(Answer, "end", lambda answer, error=None: ended.append(answer))
    result = chat(talker, "\ufeff[b]Hi\r\n\nAnd?", "--system", "Be")
    model, seen, expected = bl.load(talker), "s:Be;", ""
    for line in ("[b]Hi", "And?"):
        ids = torch.tensor([tokenizer.encode(seen := f"{seen}u:{line};a:")])
        reply = tokenizer.decode(model.generate(ids, max_new_tokens=5)[0, -5:])
        seen, expected = f"{seen}{reply};", f"{expected}{reply}\n"
    assert result.stdout == expected and result.stderr.count("5 tokens in") == 2
    assert [answer.cached_tokens for answer in ended[1:]] == [0, len(ended[1].prompt) + 4]


def test_the_oldest_turns_make_room(talker, tokenizer, monkeypatch):
    ended = []
    monkeypatch.setattr(Answer, "end", lambda answer, error=None: ended.append(answer))
    result = chat(talker, "one\ntwo\nsix\nten\nend\n", "--system", "Be", "--no-compile")
    assert result.exit_code == 0 and result.stderr.count("are forgotten") == 1
    last = tokenizer.decode(ended[-1].prompt)
    assert last.startswith("s:Be;u:ten;") and last.endswith("u:end;a:")


def test_ctrl_c_stops_one_answer(talker, monkeypatch):
    add, sent = Answer.add, []

    def interrupted(answer, token):
        if len(answer.tokens) == 1 and answer.on_text and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGINT))
        return add(answer, token)

    monkeypatch.setattr(Answer, "add", interrupted)
    result = chat(talker, "a\nb\n", "--no-compile")
    assert result.exit_code == 0 and list(map(len, result.stdout.split())) == [2, 5]


def test_sampling_options_are_those_of_generate(talker, cli):
    options = "--no-compile", "--temperature", "2", "--top-p", "0.9", "--seed"
    first, again, other = (chat(talker, "a", *options, seed).stdout for seed in "112")
    assert first == again != other
    greedy = chat(talker, "a", "--no-compile", "--repetition-penalty", "3").stdout
    narrow = "--temperature", 2, "--top-k", 1, "--min-p", 0.1, "--repetition-penalty", 3
    assert cli("generate", talker, "a", "-n", 5, *narrow).stdout == greedy


def test_refusals(talker, bert, refusal):
    assert "fills the context of 64" in chat(talker, "x" * 70, "--no-compile").stderr
    assert "line 2 of the input is not UTF-8" in chat(talker, b"\n\xff", "--no-compile").stderr
    assert "BertModel" in refusal("chat", bert)
    assert "--api-key is empty" in refusal("serve", talker, "--api-key", "")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen on" in refusal("serve", talker, "--port", taken.getsockname()[1])
