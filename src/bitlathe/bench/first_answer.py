"""The process that the startup suite watches. After each stage it prints how long that took."""

import sys
from time import perf_counter

import torch
from torch import nn

import bitlathe as bl

STAGE_ENDED = "stage ended after"


def answer(scheme: str, width: int, prompts: tuple[int, ...]) -> None:
    """Use the kernels of a language model: a lookup, then layers on a prompt and on one token."""
    vocabulary = 4 * width
    layers = nn.Embedding(vocabulary, width), nn.Linear(width, width), nn.Linear(width, vocabulary)
    started = perf_counter()
    model = bl.quantize(nn.Sequential(*layers), scheme)
    with torch.no_grad():
        for tokens in (*prompts, 1):
            model(torch.arange(tokens))
    print(STAGE_ENDED, perf_counter() - started, file=sys.stderr)


if __name__ == "__main__":
    answer(sys.argv[1], width=256, prompts=(40,))
    answer(sys.argv[1], width=333, prompts=(2, 7, 131))
