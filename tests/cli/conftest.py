import pytest
import torch
import transformers
from typer.testing import CliRunner

from bitlathe.bench import comparison, timing
from bitlathe.cli import app
from support.tiny_llama import SIZES, byte_tokenizer, tiny_llama


@pytest.fixture(autouse=True)
def offline_and_brief(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(comparison, "_SECONDS", 0)
    monkeypatch.setattr(timing, "_SHORTEST_SAMPLE", 1e-9)
    monkeypatch.setattr(timing, "FEWEST_ROUNDS", 1)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def cli():
    def run(*arguments, fails=False):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.output
        return result

    return run


@pytest.fixture(scope="session")
def refusal(cli):
    """The one message of a command that fails."""

    def run(*arguments):
        result = cli(*arguments, fails=True)
        assert result.exit_code == 1
        assert result.stdout == ""
        assert result.stderr.count("error: ") == 1
        assert "BITLATHE_VERBOSE" not in result.stderr  # which only unforeseen errors mention
        return result.stderr.partition("error: ")[2]

    return run


@pytest.fixture(scope="session")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    def save(*parts):
        folder = tmp_path_factory.mktemp("model")
        for part in parts:
            part.save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="session")
def make_llama():
    return tiny_llama


@pytest.fixture(scope="session")
def llama(saved, make_llama, tokenizer):
    return saved(make_llama(), tokenizer)


@pytest.fixture(scope="session")
def bert(saved, tokenizer):
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=257, num_attention_heads=2, **SIZES)
    return saved(transformers.BertModel(config), tokenizer)


@pytest.fixture(scope="session")
def quantized_llama(cli, llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    cli("quantize", llama, "-o", folder, "--no-compare")
    return folder
