"""Outputs that MegEngine computed, where they lie beside the checkout."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

import bitlathe as bl
from support.elementwise import assert_matches

GOLDEN = Path(__file__).parents[3] / "shared" / "golden"
INDEX = json.loads((GOLDEN / "index.json").read_text())["cases"] if GOLDEN.exists() else []
CASES = [case for case in INDEX if case["op"] != "conv"]

archive = cache(lambda name: np.load(GOLDEN / name))


def check(case):
    def array(role):
        return torch.from_numpy(archive(case["file"])[f"{case['name']}.{role}"])

    mode, operands = case["mode"].lower(), [array(role) for role in "xyz"[: len(case["inputs"])]]
    if case["op"] == "bool":
        assert torch.equal(bl.ops.elementwise(mode, *operands), array("out"))
    else:
        pairs = zip(operands, case["inputs"], strict=True)
        operands = [bl.QTensor(codes, bl.QType(**described)) for codes, described in pairs]
        out = bl.ops.elementwise(mode, *operands, out_type=bl.QType(**case["output"]))
        assert_matches(mode, out.codes, array("out"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_best_kernel_and_the_reference_match(case):
    check(case)
    with bl.limit_isa("reference"):
        check(case)
