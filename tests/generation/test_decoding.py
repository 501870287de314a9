"""Our token loop gives what transformers' gives: tokens, scores, caches and side effects."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, normalizers
from tokenizers.decoders import Fuse
from tokenizers.models import BPE, WordLevel
from tokenizers.pre_tokenizers import Split
from transformers import StopStringCriteria

import bitlathe as bl
from bitlathe.generation import cache
from bitlathe.graph import traced
from bitlathe.integrations.generation.stop_strings import StopStrings
from support.generation import DETAILS, Collector, native, same_caches, same_generation, twins
from support.tiny_llama import byte_tokenizer
from tiny_models import TOKENS, causal_model

PADDED = torch.ones_like(TOKENS).index_put((torch.tensor(0), torch.arange(2)), torch.tensor(0))
SAMPLED = {"do_sample": True, "temperature": 0.8}


def test_one_graph_serves_every_kind_of_call(models, monkeypatch):
    native(models[0], TOKENS, max_new_tokens=1)
    monkeypatch.setattr(traced, "trace", None)
    for length in (1, 2, 16, 600):
        same_generation(models, torch.randint(3, 128, (1, length)), min_new_tokens=5)
    same_generation(models, TOKENS, attention_mask=PADDED, num_beams=2)
    same_generation(models, TOKENS[:1], tokens=80, min_new_tokens=80, **SAMPLED)


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 5, "repetition_penalty": 1.3},
        {"top_k": 0, "top_p": 0.6, "suppress_tokens": [4, 200], "begin_suppress_tokens": [9]},
        {"top_p": 0.9, "min_p": 0.3, "min_length": 9},
        {"top_k": 0, "num_return_sequences": 3},
        {"typical_p": 0.7, "no_repeat_ngram_size": 2, "renormalize_logits": True},
    ],
    ids=str,
)
def test_sampling_draws_the_same_tokens_from_a_seed(models, options):
    same_generation(models, TOKENS, attention_mask=PADDED, **SAMPLED, **options)


def test_rows_that_end_early_are_padded_and_may_leave(models):
    ours, _ = same_generation(models, TOKENS, attention_mask=PADDED, **SAMPLED)
    options = {"attention_mask": PADDED, "eos_token_id": int(ours.sequences[0, -4]), **SAMPLED}
    ours, theirs = same_generation(models, TOKENS, **options)
    assert ours.sequences[0, -1] == 0
    same_caches(ours.cache, theirs.cache, torch.nn.functional.pad(PADDED, (0, 7), value=1))
    assert torch.equal(native(models[0], TOKENS, max_new_tokens=8, **options)[0], ours.sequences)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"early_stopping": True, "num_return_sequences": 3},
        {"early_stopping": "never", "length_penalty": 2.0, "repetition_penalty": 1.2},
        {"length_penalty": -1.0, "forced_bos_token_id": 5, "num_return_sequences": 2},
        {"do_sample": True, "top_k": 0},
    ],
    ids=str,
)
def test_beam_search(models, options):
    ends = list(range(20, 128, 9))  # so many that hypotheses end at all lengths
    options = {"num_beams": 3, "eos_token_id": ends, "attention_mask": PADDED, **options}
    same_generation(models, TOKENS, tokens=12, **options)


def test_beams_that_are_allowed_only_one_text(models):
    options = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 5}
    options["prefix_allowed_tokens_fn"] = lambda sample, ids: [9 if len(ids) < 8 else 2]
    ours, theirs = native(models[0], TOKENS, **options)[0], models[1].generate(TOKENS, **options)
    assert ours.shape == theirs.shape and torch.equal(ours[::2], theirs[::2])


def test_beams_share_full_pages_and_return_their_cache(models):
    ids, options = torch.randint(3, 128, (1, 125)), {"num_beams": 3, "num_return_sequences": 3}
    ours, _ = same_generation(models, ids, min_new_tokens=8, **options)
    with torch.no_grad():
        same_caches(ours.cache, models[1](ours.sequences[:, :-1]).cache)


def test_a_returned_cache_can_be_continued_twice_and_by_the_model_itself(models):
    ours, theirs = same_generation(models, TOKENS[:1])
    same_caches(ours.cache, theirs.cache)
    for token, is_whole in ((5, True), (6, False)):
        ids = torch.cat([ours.sequences, torch.tensor([[token, 7]])], 1)
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 4}
        ids, caches = (
            ids if is_whole else ids[:, -3:],
            [copy.deepcopy(x.cache) for x in (ours, theirs)],
        )
        written, _ = native(models[0], ids, cache=caches[0], **options)
        assert torch.equal(written, models[1].generate(ids, cache=caches[1], **options))
        same_caches(*caches)
    logits = (models[1](TOKENS[:1, :1], cache=each).logits for each in caches)
    torch.testing.assert_close(*logits, atol=2e-3, rtol=0)


@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")
@pytest.mark.parametrize("options", [{"repetition_penalty": 1.2}, {"num_beams": 2}], ids=str)
def test_a_prompt_of_embeddings(models, options):
    embeddings = models[1].get_input_embeddings()(TOKENS)
    same_generation(models, None, inputs_embeds=embeddings, attention_mask=PADDED, **options)
    outputs = same_generation(models, TOKENS[1:], 30, inputs_embeds=embeddings[:1])
    same_caches(*(output.cache for output in outputs))


def test_users_processors_criteria_and_streamers_see_the_same_calls(models):
    def calls_of(generate):
        calls = Collector()

        def process(ids, scores):
            calls.put(ids)
            return scores

        def stop(ids, scores):
            calls.put(torch.tensor([ids.shape[1], len(scores)]))
            return torch.tensor([ids.shape[1] == 45])

        options = {"logits_processor": [process], "stopping_criteria": [stop], "streamer": calls}
        generate(TOKENS[:1].repeat(1, 3), max_new_tokens=40, **options, **DETAILS)
        return calls.events

    assert calls_of(lambda *a, **k: native(models[0], *a, **k)) == calls_of(models[1].generate)


@pytest.mark.parametrize("samples", [False, True])
def test_a_processor_may_change_the_type_or_write_in_place(models, samples):
    def coarse(ids, scores):
        return (scores * 4).round().bfloat16()

    def in_place(ids, scores):
        return scores.index_fill_(1, torch.arange(64), -3.0)

    for processor in (coarse, in_place):
        same_generation(models, TOKENS[:1], 4, logits_processor=[processor], do_sample=samples)


def test_stop_strings(models):
    letters = Tokenizer(WordLevel({chr(33 + n): n for n in range(128)}, "!"))
    letters.pre_tokenizer, letters.decoder = Split("", "isolated"), Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters)
    whole, _ = same_generation(models, TOKENS[:1], 12, **SAMPLED)
    strings = ["never", tokenizer.decode(whole.sequences[0, 10:13])]
    options = {"stop_strings": strings, "tokenizer": tokenizer, **SAMPLED}
    assert same_generation(models, TOKENS[:1], 12, **options)[0].sequences.shape[1] == 13
    with pytest.raises(ValueError, match="could not locate a tokenizer"):
        models[0].generate(TOKENS[:1], max_new_tokens=2, stop_strings="x")


@pytest.mark.parametrize("falls_back_on_bytes", [False, True])
def test_stop_strings_end_where_transformers_says(falls_back_on_bytes):
    tokenizer = byte_tokenizer()
    if falls_back_on_bytes:
        pieces = [*(f"<0x{n:02X}>" for n in range(256)), *"▁abcdef", "ab", "▁a", "▁ab", "b▁"]
        merges = [("a", "b"), ("▁", "a"), ("▁", "ab"), ("b", "▁")]
        vocabulary = {piece: n for n, piece in enumerate(pieces)}
        inner = Tokenizer(BPE(vocabulary, merges, byte_fallback=True))
        inner.normalizer = normalizers.Replace(" ", "▁")
        steps = [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            Fuse(),
            decoders.Strip(" ", 1),
        ]
        inner.decoder = decoders.Sequence(steps)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner)
    ids = torch.tensor([tokenizer.encode("c ab a日本語本語本b \n\nab ac é")])
    for strings in (["a"], [" a", "\n\n"], ["語本"], ["b ", "é"], ["本b \n"], [" "]):
        ours, theirs = (
            [bool(criterion(ids[:, :n], None)) for n in range(1, ids.shape[1] + 1)]
            for criterion in (
                kind(tokenizer, strings) for kind in (StopStrings, StopStringCriteria)
            )
        )
        assert ours == theirs and any(ours), strings


def test_threads_generate_at_once(models):
    prompts = [torch.arange(3, 6 + extra)[None] for extra in range(4)]
    with ThreadPoolExecutor(4) as pool:
        ours = list(pool.map(lambda ids: native(models[0], ids, max_new_tokens=9)[0], prompts))
    assert all(map(torch.equal, ours, (models[1].generate(x, max_new_tokens=9) for x in prompts)))


def test_an_interrupt_leaves_the_model_and_the_users_cache_as_they_were(models):
    def interrupt(ids, scores):
        if ids.shape[1] == 9:
            raise KeyboardInterrupt
        return scores

    own = transformers.DynamicCache()
    with pytest.raises(KeyboardInterrupt):
        models[0].generate(TOKENS, max_new_tokens=8, cache=own, logits_processor=[interrupt])
    assert own.get_seq_length() == 0
    same_generation(models, TOKENS)


def test_a_context_past_memory_is_refused(models, monkeypatch):
    monkeypatch.setattr(cache, "physical_memory", lambda: 50_000)
    with pytest.raises(MemoryError, match='1 x 300 tokens.*cache="int8"'):
        models[0].generate(torch.full((1, 300), 5), max_new_tokens=2)


def test_other_models_and_copies_keep_transformers_loop():
    models = twins(causal_model())
    assert "generate" not in vars(models[1])
    assert type(models[0])._sample.__code__.co_filename == transformers.generation.utils.__file__
    for twin in (copy.deepcopy(models[0]), pickle.loads(pickle.dumps(models[0]))):
        assert twin.generate.__self__ is twin
        assert "generate" not in [x.op for x in bl.explain(twin.generate, TOKENS, max_new_tokens=1)]


def test_bad_options_are_refused(models):
    with pytest.raises(ValueError, match="int4.*auto"):
        bl.compile(models[0], cache="int4")
    with pytest.raises(TypeError, match="speculate must be True or False"):
        bl.compile(models[0], speculate=4)
