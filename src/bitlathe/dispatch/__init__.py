"""Choosing a kernel from a table of candidates, and saying why. It knows no operator."""

from bitlathe.dispatch.explanation import RECORDING, Choice, Explanation, explain, record
from bitlathe.dispatch.isa import ISA_LIMIT, best_target, limit_isa
from bitlathe.dispatch.table import (
    Candidate,
    OneOf,
    Requirement,
    Table,
    UnsupportedError,
)

__all__ = [
    "ISA_LIMIT",
    "RECORDING",
    "Candidate",
    "Choice",
    "Explanation",
    "OneOf",
    "Requirement",
    "Table",
    "UnsupportedError",
    "best_target",
    "explain",
    "limit_isa",
    "record",
]
