"""Joins `bitlathe.generation` to transformers, through its public interfaces.

    stand_ins     a `Cache`, an attention function and a mask function to trace a model with
    decoders      tracing the model's pass once, and checking it
    rotary        rotary positions that change with the length of the text
    settings      logits processors and stopping criteria, as the loop's rules
    stop_strings  that criterion, made without a pause
    prompts       the inputs of `generate()` as sequences, and their cache as transformers' own
    call          one call, from its prepared arguments to its output
    generate      `model.generate`, which runs our loop or says why not

Most of those modules import transformers; this one does not.
"""

CACHE_KEYWORDS = ("cache", "past_key_values")


class DeclinedError(Exception):
    """Why transformers' own loop has to serve this call."""


class RightPaddingError(DeclinedError):
    """Mostly a slip, which transformers warns of. It is not worth the wait for a trace."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise DeclinedError(reason)
