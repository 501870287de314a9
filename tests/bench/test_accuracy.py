import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from bitlathe.bench import language
from bitlathe.bench.accuracy import Agreement, closeness
from bitlathe.bench.text import read_text, sample_text
from bitlathe.integrations import extras


def test_closeness():
    found = closeness(torch.tensor([2.0, 0.0]), torch.tensor([2.0, 2.0]))
    assert found == pytest.approx({"error": 1, "cosine": 0.5**0.5})
    assert closeness(torch.zeros(3), torch.zeros(3)) == {"error": 0, "cosine": 1}


def test_agreement_matches_torch_over_uneven_pieces():
    torch.manual_seed(0)
    reference, targets = torch.randn(90, 11), torch.randint(11, (90,))
    logits = reference + torch.randn(90, 11)
    totals = Agreement()
    for piece in (slice(70), slice(70, None)):
        totals.add(reference[piece], logits[piece], targets[piece])
    assert totals.figures() == pytest.approx(
        {
            "kl": F.kl_div(logits.log_softmax(1), reference.softmax(1), reduction="sum").item()
            / 90,
            "perplexity": F.cross_entropy(logits, targets).exp().item(),
            "top1": (logits.argmax(1) == reference.argmax(1)).sum().item() / 90,
        },
        rel=1e-5,
    )


def test_a_token_that_both_rule_out_adds_no_divergence():
    logits, totals = torch.tensor([[0.0, 0.0, -math.inf]]), Agreement()
    totals.add(logits, logits, torch.tensor([0]))
    assert totals.figures() == pytest.approx({"kl": 0, "perplexity": 2, "top1": 1})


@pytest.mark.parametrize(
    ("first_token", "expected"),
    [(None, [[0, 1, 2], [3, 4, 5]]), (0, [[0, 1, 2], [0, 3, 4], [0, 5, 6]])],
)
def test_each_window_opens_as_the_tokenizer_does(monkeypatch, first_token, expected):
    monkeypatch.setattr(language, "token_ids", lambda *_: torch.arange(7)[None])
    tokenizer = SimpleNamespace(bos_token_id=first_token)
    subject = SimpleNamespace(tokenizer=tokenizer, at_most_context=lambda _: 3)
    assert [ids.tolist() for ids in language.windows(subject, None, 7)] == expected


def test_the_sample_text_is_long_enough_for_any_tokenizer():
    assert len(sample_text().split()) >= 1200


def test_only_the_start_of_a_large_file_is_read(tmp_path):
    (tmp_path / "book.txt").write_text("word " * 100_000)
    assert 10 <= len(read_text(tmp_path / "book.txt", tokens=10).split()) < 100


@pytest.mark.parametrize(
    ("origin", "command"),
    [
        ('{"url": "file:///my%20src", "dir_info": {"editable": true}}', '-e "/my src[hf]"'),
        ('{"url": "file:///dist/b.whl", "archive_info": {}}', '"/dist/b.whl[hf]"'),
        (
            '{"url": "file:///src", "vcs_info": {"vcs": "git", "commit_id": "abc"}}',
            '"bitlathe[hf] @ git+file:///src@abc"',
        ),
        (None, '"/path/to/bitlathe[hf]"'),
    ],
)
def test_the_install_command_names_where_this_copy_came_from(monkeypatch, origin, command):
    installed = SimpleNamespace(read_text=lambda _: origin)
    monkeypatch.setattr(extras.metadata, "distribution", lambda _: installed)
    assert extras.install_command("hf") == f"pip install {command}"
