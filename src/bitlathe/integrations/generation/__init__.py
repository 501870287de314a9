"""Joins `bitlathe.generation` to transformers, through its public interfaces.

    stand_ins   a `Cache`, an attention function and a mask function to trace a model with
    decoders    tracing the model's pass once, and checking it
    settings    logits processors and stopping criteria, as the loop's rules
    prompts     the inputs of `generate()` as sequences, and their cache as transformers' own
    call        one call, from its prepared arguments to its output
    generate    `model.generate`, which runs our loop or says why not

Those modules import transformers; this one does not.
"""

CACHE_KEYWORDS = ("cache", "past_key_values")


class DeclinedError(Exception):
    """Why transformers' own loop has to serve this call."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise DeclinedError(reason)
