"""MegEngine's own outputs, where they lie beside the checkout."""

import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

import bitlathe as bl

FOLDER = Path(__file__).parents[3] / "shared" / "golden"
INDEX = FOLDER / "index.json"
CASES = json.loads(INDEX.read_text())["cases"] if INDEX.exists() else []
TOLERANCES = {"float32": 1e-5, "float16": 3e-3}


def qtype(description):
    return bl.QType(description["dtype"], description["scale"]) if "scale" in description else None


@pytest.mark.parametrize("case", [c for c in CASES if c["op"] == "conv"], ids=lambda c: c["name"])
@pytest.mark.parametrize("generated", [True, False])
def test_output_matches(case, generated):
    with np.load(FOLDER / case["file"]) as archive:
        arrays = {
            role: torch.from_numpy(archive[f"{case['name']}.{role}"])
            for role in ("src", "filter", "bias", "out")
        }
    expected = arrays.pop("out")
    operands = [bl.QTensor(a, t) if (t := qtype(case[role])) else a for role, a in arrays.items()]
    options = {name: case[name] for name in ("stride", "padding", "groups", "flip")}
    options |= {"activation": case["nonlinearity"].lower(), "layout": case["format"].lower()}
    options["out_type"] = qtype(case["output"])

    with nullcontext() if generated else bl.limit_isa("reference"):
        result = bl.ops.conv2d(*operands, **options)
        (choice,) = bl.explain(bl.ops.conv2d, *operands, **options)

    tolerance = TOLERANCES.get(case["output"]["dtype"], 0)
    actual = result.codes if options["out_type"] else result
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert (choice.target != "reference") == generated
