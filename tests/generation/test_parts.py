"""The rules on a large vocabulary, and a cache's pages."""

import numpy as np
import pytest
import torch
import transformers

from bitlathe.formats.pages import CACHE_FORMATS, PAGE, HeadLayout
from bitlathe.generation.cache import CacheLayout, KVCache
from bitlathe.generation.scores import MinP, Scores, TopK, TopP, applied

IDS = np.zeros((3, 1), np.int64)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *((TopK(k), transformers.TopKLogitsWarper(k)) for k in (1, 50, 300, 9000)),
        *((TopP(p), transformers.TopPLogitsWarper(p)) for p in (0.0, 0.5, 0.95)),
        *((MinP(p), transformers.MinPLogitsWarper(p)) for p in (0.0, 0.05, 1.0)),
    ],
    ids=lambda rule: repr(rule) if "transformers" not in type(rule).__module__ else "",
)
def test_rules_keep_what_transformers_keeps_and_draw_what_torch_draws(ours, theirs):
    logits = torch.randn(3, 5003) * torch.tensor([[0.5], [3.0], [6.0]])
    logits[1, ::2] = -torch.inf
    logits[2, -40:] += 20  # the best lie past the last whole row of columns
    scores, expected = applied([ours], IDS, logits), theirs(None, logits)
    torch.manual_seed(1)
    drawn = scores.drawn()
    torch.manual_seed(1)
    assert drawn.tolist() == torch.multinomial(expected.softmax(-1), 1)[:, 0].tolist()
    assert torch.equal(scores.tensor(), expected)


def test_top_k_keeps_ties():
    logits = torch.randint(0, 200, (3, 5003)).float()
    expected = transformers.TopKLogitsWarper(30)(None, logits)
    assert torch.equal(applied([TopK(30)], IDS, logits).tensor(), expected)


def test_a_generator_of_its_own_draws_from_the_same_distribution():
    chances, generator = torch.tensor([0.5, 0.05, 0.3, 0.15]), torch.Generator().manual_seed(0)
    scores = TopK(3)(IDS, Scores.of(chances.log().repeat(4000, 1)))
    shares = np.bincount(scores.drawn(generator), minlength=4) / 4000
    np.testing.assert_allclose(shares, np.array([0.5, 0, 0.3, 0.15]) / 0.95, atol=0.025)


def cache_with(*windows):
    layout = CacheLayout()
    for index, window in enumerate(windows):
        layout.add(index, 1, HeadLayout(CACHE_FORMATS["float32"], 4, 4), window)
    return KVCache(layout)


def append(cache, tokens):
    rows = torch.randn(1, tokens, 4)
    cache.extend(tokens)
    cache.write(0, rows, rows)
    return rows


def test_a_window_gives_up_the_pages_behind_it():
    cache = cache_with(None, 10)
    for _ in range(5 * PAGE):
        cache.extend(1)
    assert sorted(cache.table.pages) == [*((number, 0) for number in range(5)), (4, 1)]
    assert cache.can_crop(4 * PAGE + 9) and not cache.can_crop(4 * PAGE + 8)


def test_a_fork_shares_pages_until_either_writes_to_one():
    cache = cache_with(None)
    start = append(cache, 2 * PAGE + 5)
    twin = cache.fork(cache.length)
    assert twin.table.pages[1, 0] is cache.table.pages[1, 0]
    own = append(twin, 3)
    cache.crop(PAGE + 1)
    other = append(cache, PAGE + 9)
    assert torch.equal(twin.read(0, 0)[0], torch.cat([start, own], 1))
    assert torch.equal(cache.read(0, 0)[1], torch.cat([start[:, : PAGE + 1], other], 1))
    assert twin.table.pages[0, 0] is cache.table.pages[0, 0]
