"""The text that models are compared on."""

from importlib import resources
from pathlib import Path

MOST_CHARACTERS_PER_TOKEN = 32


def sample_text() -> str:
    """About 1,500 tokens of English prose in a dozen registers."""
    return resources.files(__package__).joinpath("sample.txt").read_text(encoding="utf-8")


def read_text(path: Path, tokens: int) -> str:
    """Enough of the start of a UTF-8 file for `tokens` tokens, however large the file is."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(tokens * MOST_CHARACTERS_PER_TOKEN).strip()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if not text:
        raise ValueError(f"{path} holds no text")
    return text
