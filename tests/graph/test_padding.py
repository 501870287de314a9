"""A ragged batch costs what its real tokens cost, and they get the answers that they always did."""

import copy

import pytest
import torch

import bitlathe as bl
from bitlathe.graph.ragged import Ragged
from graph.test_entry_points import tokenizer
from integrations.test_architectures import tiny_model
from support.plans import planned, thorough
from tiny_models import error

LENGTHS = torch.tensor([70, 1, 33, 9])
RIGHT = (torch.arange(70) < LENGTHS[:, None]).long()
TOKENS = torch.arange(280).view(4, 70) % 120 + 4


def models(loader, kind, **options):
    eager = bl.quantize(tiny_model(loader, kind), bl.Scheme("int8", matmul="int16"))
    return bl.compile(copy.deepcopy(eager), **options), eager


def run(model, mask):
    """Its first output, and whether that came with no work on padding."""
    outputs, tokens = [], TOKENS[: len(mask), : mask.shape[1]]
    choices = bl.explain(lambda: outputs.append(model(input_ids=tokens, attention_mask=mask)))
    return outputs[0][0], any(choice.op == "padding" for choice in choices)


def test_the_tables():
    ragged = Ragged.of(torch.tensor([[1, 1, 1, 0], [0, 1, 1, 0]]))
    assert ragged.tokens == 5 and ragged.spans.tolist() == [[0, 3, 0], [3, 2, 1]]
    assert ragged.numbers.flatten().tolist() == [0, 1, 2, -1, -1, 3, 4, -1]
    for mask in ([[1, 0, 1, 0]], [[1, 0], [0, 0]], [[1, 1]], [[1, 2, 0]]):
        assert Ragged.of(torch.tensor(mask)) is None


def test_a_classifier_skips_padding_unless_it_would_read_some():
    model, eager = models("AutoModelForSequenceClassification", "bert")
    holed = RIGHT.index_fill(1, torch.tensor(4), 0)
    for mask, skips in (
        (RIGHT, True),
        (RIGHT[1:, :40], True),
        (RIGHT.flip(1), False),
        (holed, False),
    ):
        logits, has_skipped = run(model, mask)
        assert has_skipped == skips and error(logits, run(eager, mask)[0]) < 1e-3


def test_padded_positions_are_returned_unless_asked():
    model, _ = models("AutoModel", "distilbert")
    whole, has_skipped = run(model, RIGHT)
    assert not has_skipped
    states, has_skipped = run(bl.compile(model, skip_padding=True), RIGHT)
    assert has_skipped and error(states, whole * RIGHT[..., None]) < 1e-5


@thorough
@pytest.mark.filterwarnings("ignore:.*stayed float")
@pytest.mark.parametrize(
    ("kind", "mask", "skips"),
    [
        *((kind, RIGHT, True) for kind in ("mpnet", "roberta", "modernbert", "deberta-v2")),
        ("qwen3", RIGHT.flip(1), True),
        ("bert", RIGHT[2:3], True),
        ("convbert", RIGHT, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_architectures(kind, mask, skips):
    model, eager = models("AutoModel", kind, skip_padding=True)
    (states, has_skipped), is_real = run(model, mask), mask.bool()
    assert error(states[is_real], run(eager, mask)[0][is_real]) < 1e-3
    assert has_skipped == skips


def test_a_sentence_transformer_skips_what_its_pooling_ignores(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    tiny_model("AutoModel", "bert").save_pretrained(tmp_path), tokenizer().save_pretrained(tmp_path)
    model, texts = library.SentenceTransformer(str(tmp_path)), ["a small red lathe", "a", "red"]
    expected = model.encode(texts, convert_to_tensor=True)
    bl.compile(model)
    assert error(planned(model.encode, texts, convert_to_tensor=True), expected) < 1e-5
    for output, skips in (("sentence_embedding", True), (None, False)):
        choices = bl.explain(model.encode, texts, output_value=output)
        assert any(choice.op == "padding" for choice in choices) == skips
