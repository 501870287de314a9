"""Random damage to JSON values and to bytes."""

import os

ROUNDS = 2000 if os.environ.get("BITLATHE_THOROUGH") else 60

_ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 3, 2**31, 2**63, 10**30, 0.5, float("nan"), float("inf")),
    *("", "auto", "int8", "float32", "../x.safetensors", "a\0.safetensors", "\ud800", "x" * 300),
    *([], [0], [[]], [2**31 - 1] * 3, [None, None], ["a", "b"], [4, 2.0], {}, {"": None}),
]


def mutated(value, chance):
    """A copy in which one value, at any depth, is replaced or removed."""
    if not isinstance(value, dict | list) or not value or chance.random() < 0.1:
        return chance.choice(_ODD_VALUES)
    copy = value.copy()
    key = chance.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if chance.random() < 0.1:
        del copy[key]
    else:
        copy[key] = mutated(copy[key], chance)
    return copy


def flipped(data, chance, within):
    """With one bit changed among the first `within` bytes."""
    damaged = bytearray(data)
    damaged[chance.randrange(within)] ^= 1 << chance.randrange(8)
    return bytes(damaged)
