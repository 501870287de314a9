"""GGUF, llama.cpp's format: one file, or a numbered series, with the config and the tokenizer."""

from bitlathe.integrations.importers.gguf.container import SPLIT, is_gguf
from bitlathe.integrations.importers.gguf.model import tokenizer_in, translate

__all__ = ["SPLIT", "is_gguf", "tokenizer_in", "translate"]
