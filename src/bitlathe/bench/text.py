"""The text that models are compared and calibrated on: the built-in sample, or the user's file."""

import json
import re
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

_MOST_CHARACTERS_PER_TOKEN = 32
_MOST_JSON = 1 << 26  # characters
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_SUFFIXES = frozenset({".txt", ".md", ".rst", *_JSON_SUFFIXES})  # of those in a folder
_TEXT_KEYS = ("text", "content", "messages", "prompt")
_VISIBLE = re.compile(r"\S")

Document = str | list[dict[str, Any]]  # text, or the messages of a chat


def sample_text() -> str:
    """About 1,500 tokens of English prose in a dozen registers."""
    return resources.files(__package__).joinpath("sample.txt").read_text(encoding="utf-8")


def read_text(path: Path, tokens: int) -> str:
    """Enough of the start of a UTF-8 file for `tokens` tokens, however large the file is."""
    return _start_of(path, tokens * _MOST_CHARACTERS_PER_TOKEN).strip()


def read_documents(path: Path, tokens: int) -> list[Document]:
    """Enough of a plain text, JSON or JSON Lines file for `tokens` tokens."""
    if path.suffix.lower() not in _JSON_SUFFIXES:
        return [read_text(path, tokens)]
    documents, wanted = [], tokens * _MOST_CHARACTERS_PER_TOKEN
    for place, entry in _json_entries(path):
        if document := _document_in(entry, place):
            documents.append(document)
            if (wanted := wanted - len(str(document))) < 0:
                break
    if not documents:
        raise ValueError(f"{path} holds no text")
    return documents


def _start_of(path: Path, characters: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(characters)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:  # UTF-16 without its mark decodes, to nonsense
        raise ValueError(f"{path} is not UTF-8 text: it holds zero bytes")
    if not text.strip():
        raise ValueError(f"{path} holds no text")
    return text


def _json_entries(path: Path) -> Iterator[tuple[str, Any]]:
    """Each value with its place. The items of an array are values too, unless they are a chat."""
    text, decoder = _start_of(path, _MOST_JSON), json.JSONDecoder()
    line, start, end = 1, 0, 0
    while found := _VISIBLE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        place = f"line {line} of {path}"
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cut = f"; only {_MOST_JSON:,} characters are read" if len(text) == _MOST_JSON else ""
            raise ValueError(f"{path} is not JSON: {error}{cut}") from None
        if isinstance(value, list) and not _is_chat(value):
            yield from ((f"item {n} on {place}", item) for n, item in enumerate(value, start=1))
        else:
            yield place, value


def _document_in(entry: Any, place: str) -> Document | None:
    """None for an entry that is blank."""
    if isinstance(entry, dict) and (keys := [key for key in _TEXT_KEYS if key in entry]):
        entry = next((entry[key] for key in keys if entry[key]), "")
    if isinstance(entry, str):
        return entry if entry.strip() else None
    if isinstance(entry, list) and _is_chat(entry):
        return entry or None
    raise ValueError(
        f"{place} has no text: give a string, or an object with one of the keys "
        + ", ".join(_TEXT_KEYS)
    )


def _is_chat(entries: list[Any]) -> bool:
    return all(
        isinstance(entry, dict) and "role" in entry and isinstance(entry.get("content"), str)
        for entry in entries
    )
