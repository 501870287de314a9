"""An answer's text, the writer's slots, and the prefixes that it remembers."""

import copy
import signal
import threading

import numpy as np
import pytest
import torch

import bitlathe as bl
from bitlathe.generation.prefixes import Prefixes
from bitlathe.generation.scores import Bias, Scores
from bitlathe.integrations.pretrained import Pretrained
from bitlathe.serving.answer import Answer
from bitlathe.serving.api.model_thread import ModelThread
from bitlathe.serving.settings import Settings
from bitlathe.serving.writer import Writer
from support.tiny_llama import byte_tokenizer, tiny_llama

TOKENIZER = byte_tokenizer()


@pytest.fixture(scope="module")
def model():
    tiny = tiny_llama(max_position_embeddings=256, initializer_range=0.1).eval()
    return bl.compile(bl.quantize(tiny, bl.Scheme("int8", matmul="int16")))


def pieces_of(text, most=99, **options):
    pieces = []
    answer = Answer([], most, Settings(), on_text=pieces.append, **options)
    answer.begin(TOKENIZER, {256})
    for token in TOKENIZER.encode(text):
        if answer.add(token):
            break
    assert "".join(pieces) == answer.text
    return pieces, answer.finish


def test_text_comes_in_whole_characters_and_ends_before_a_stop_string():
    assert pieces_of("né 🙂<end>x") == (["n", "é", " ", "🙂"], "stop")
    assert pieces_of("a\n-b\n\nc", stop=["\n\n", "zz"]) == (["a", "\n-", "b"], "stop")
    assert pieces_of("abc", most=2, stop=["bc"]) == (["a", "b"], "length")


def test_openais_penalties_count_only_the_answer():
    scores = Bias({3: 5.0}, 1.0, 0.5, 1)(np.array([[0, 1, 2, 2]]), Scores.of(torch.zeros(1, 4)))
    assert scores.tensor().tolist() == [[0, -1.5, -2, 5]]


def written(writer, *answers):
    for answer in answers:
        writer.submit(answer)
    steps = 0
    while writer.is_busy:
        writer.step()
        steps += 1
    assert not any(answer.error for answer in answers)
    return [answer.tokens for answer in answers], steps


def requests():
    settings = Settings(), Settings(0.9, top_p=0.8, seed=1), Settings(1.0, seed=2, top_k=9)
    return [Answer(list(range(n, 5 + 30 * n)), 12, each) for n, each in enumerate(settings)]


def test_answers_are_the_same_together_alone_and_without_our_loop(model):
    subject = Pretrained(model, TOKENIZER)
    together, steps = written(Writer(subject, 256), *requests())
    alone, more_steps = written(Writer(subject, 256, slots=1), *requests())
    assert together == alone and steps <= 12 < more_steps
    eager = Writer(Pretrained(copy.deepcopy(model), TOKENIZER), 256)
    assert eager.objection == "it is not compiled"
    assert written(eager, *requests())[0] == together


def test_a_prefix_is_read_once_and_no_fork_disturbs_another(model):
    subject, start = Pretrained(model, TOKENIZER), list(range(100))
    writer = Writer(subject, 256)
    (first,), _ = written(writer, Answer(start, 8, Settings()))
    prompts = [*start, *first, 7], [*start[:70], 9], start[:64], start
    later = [Answer(prompt, 8, Settings()) for prompt in prompts]
    fresh = [written(Writer(subject, 256), Answer(x, 8, Settings()))[0][0] for x in prompts]
    assert written(writer, *later)[0] == fresh
    assert [answer.cached_tokens for answer in later] == [107, 70, 63, 99]


def test_requests_that_arrive_together_share_their_start(model):
    subject, start = Pretrained(model, TOKENIZER), list(range(200))

    def burst():
        return [Answer([*start, n], 8, Settings(1.0, seed=n)) for n in range(4)]

    answers, alone = burst(), [written(Writer(subject, 256), x)[0][0] for x in burst()]
    assert written(Writer(subject, 256), *answers)[0] == alone
    assert [answer.cached_tokens for answer in answers] == [0, 0, 200, 200]


def test_an_answer_that_fails_takes_no_other_with_it(model):
    writer, bad = Writer(Pretrained(model, TOKENIZER), 256), Settings(1.0, logit_bias={3: np.nan})
    answers = [Answer([1, 2], 4, settings) for settings in (bad, Settings())]
    with pytest.raises(AssertionError):
        written(writer, *answers)
    assert "no token can be drawn" in str(answers[0].error) and answers[1].finish == "length"


def test_old_prefixes_are_forgotten(model):
    decoder, _ = model.generate.decoders.open("int16")
    prefixes = Prefixes(2 * decoder.architecture.layout.bytes_for(4))
    for token in (1, 2, 3):
        sequence = decoder.sequence([token] * 4)
        sequence.cache.extend(4)
        prefixes.keep(sequence)
    assert [prefixes.resume(decoder.sequence([token] * 9)) for token in (1, 2, 3)] == [0, 4, 4]


def test_an_idle_model_thread_hears_a_signal_that_another_thread_was_sent():
    thread = ModelThread()
    usual = signal.signal(signal.SIGTERM, lambda *_: thread.stop())
    rescued = []
    rescue = threading.Timer(30, lambda: rescued.append(True) or thread.stop())
    try:
        for timer in (rescue, threading.Timer(0.05, signal.raise_signal, [signal.SIGTERM])):
            timer.start()
        thread.run()
        assert not rescued
    finally:
        rescue.cancel()
        signal.signal(signal.SIGTERM, usual)
