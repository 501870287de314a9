"""The user's own data for comparing or calibrating: text, pictures or sound."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bitlathe.bench import language, media
from bitlathe.bench.calibration import text_batches
from bitlathe.bench.samples import Inputs, sample_inputs
from bitlathe.bench.text import TEXT_SUFFIXES, Document, read_documents, sample_text
from bitlathe.integrations.pretrained import Pretrained

DEFAULT_TOKENS = 1024
DEFAULT_FILES = 64
MOST_ENTRIES = 2_000_000  # in a folder and those under it

_SUFFIXES = {
    "pictures": media.PICTURE_SUFFIXES,
    "sound": media.SOUND_SUFFIXES,
    "text": TEXT_SUFFIXES,
}


@dataclass(frozen=True)
class Texts:
    documents: list[Document]
    tokens: int
    origin: str = "the given text"

    def batches(self, subject: Pretrained) -> list[Inputs]:
        return text_batches(subject, self.documents, self.tokens)


@dataclass(frozen=True)
class Pictures:
    files: Sequence[Path]

    @property
    def origin(self) -> str:
        return _counted(self.files, "picture")

    def batches(self, subject: Pretrained) -> list[Inputs]:
        pictures = map(media.read_picture, self.files)
        return [media.picture_batch(subject, each, number) for number, each in enumerate(pictures)]


@dataclass(frozen=True)
class Sounds:
    files: Sequence[Path]

    @property
    def origin(self) -> str:
        return _counted(self.files, "recording")

    def batches(self, subject: Pretrained) -> list[Inputs]:
        return [media.sound_batch(subject, file) for file in self.files]


Data = Texts | Pictures | Sounds


def read_data(path: Path, tokens: int, most_files: int = DEFAULT_FILES) -> Data:
    """A file, or a folder with those under it. Pictures and sound are only listed here.

    Text beside pictures or sound is taken for labels or a read-me, and left out.
    """
    path.stat()  # raises if there is nothing
    files = sorted(_files_in(path)) if path.is_dir() else [path]
    found = {
        kind: _spread([file for file in files if file.suffix.lower() in suffixes], most_files)
        for kind, suffixes in _SUFFIXES.items()
    }
    if found["pictures"] and found["sound"]:
        raise ValueError(f"{path} holds both pictures and sound; name a folder with one kind")
    if found["pictures"] or found["sound"]:
        return Pictures(found["pictures"]) if found["pictures"] else Sounds(found["sound"])
    texts = [file for file in found["text"] if file.stat().st_size] if path.is_dir() else files
    if not texts:
        known = " ".join(sorted(suffix for each in _SUFFIXES.values() for suffix in each))
        raise ValueError(f"{path} holds no pictures, sound or text; their names end in {known}")
    return Texts([each for file in texts for each in read_documents(file, tokens)], tokens)


def comparison_batches(
    subject: Pretrained, data: Data | None, tokens: int
) -> tuple[list[Inputs], str]:
    """The data, or without any a sample that suits the model, and words for where it is from."""
    if data is None and subject.reads_text and subject.tokenizer is not None:
        data = Texts([sample_text()], tokens, "the built-in text")
    if data is None:
        return _made_up(subject, tokens), "made-up input"
    if isinstance(data, Texts) and not subject.reads_text:  # a decoder may still read it
        inputs = sample_inputs(subject, "\n\n".join(map(str, data.documents)))
        if "decoder_input_ids" not in inputs:
            raise ValueError(f"a {type(subject.model).__name__} reads no text")
        return [inputs], "made-up input and the given text"
    return data.batches(subject), data.origin


def _made_up(subject: Pretrained, tokens: int) -> list[Inputs]:
    if subject.is_causal:
        return [{"input_ids": ids[None]} for ids in language.windows(subject, None, tokens)]
    return [sample_inputs(subject)]


def _files_in(folder: Path) -> Iterator[Path]:
    """Hidden files are left out: macOS writes one beside each file on a foreign disk."""
    entries = 0
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        if (entries := entries + len(folders) + len(names)) > MOST_ENTRIES:
            raise ValueError(f"{folder} holds over {MOST_ENTRIES:,} files; name a smaller folder")
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _spread(files: list[Path], most: int) -> list[Path]:
    """Evenly, since a data set is often sorted by class or by speaker."""
    count = min(most, len(files))
    return [files[index * len(files) // count] for index in range(count)]


def _counted(files: Sequence[Path], noun: str) -> str:
    return f"{len(files)} {noun}{'s' * (len(files) != 1)}"
