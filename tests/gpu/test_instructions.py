"""What the kernels compile to. No card is needed."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu

SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}  # the least among the cards that get those tiles
# For each work and kernel, the starts of instructions that it must have.
EXPECTED = {
    80: {
        ("many int8", "staged"): ["mma.sync.aligned.m16n8k32.row.col.satfinite.s32.s8", "cp.async"],
        ("many fp8", "staged"): ["mma.sync.aligned.m16n8k16.row.col.f32.f16.f16", "cp.async"],
        ("few int4", "fused"): ["mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16", "cp.async"],
        ("one int4", "one_row"): ["cp.async.cg"],  # the form that copies 16 bytes
    },
    90: {
        ("many int8", "staged"): [
            "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8",
            "cp.async.bulk",
        ],
        ("many int8", "_encode"): ["ld.global.v4"],
        ("many int8", "_decode_rows"): ["ld.global.v4", "st.global.v4"],
        ("many fp8", "staged"): ["wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3"],
        ("one output", "fused"): ["wgmma.mma_async"],
        ("few int8", "fused"): ["wgmma.mma_async.sync.aligned.m64n16k32.s32.s8", "cp.async"],
        ("few int4", "fused"): ["wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16", "cp.async"],
        ("one int8", "one_row"): ["cp.async.cg"],
        ("one int4", "one_row"): ["cp.async.cg"],
        ("embedding", "_decode_rows"): ["st.global.v4"],
        ("convolution", "fused"): ["wgmma.mma_async"],
        ("elementwise", "_elementwise"): ["ld.global.v4", "div.rn.f32"],
    },
}


def compiled(architecture):
    pytest.importorskip("triton")
    works = dict.fromkeys(work for work, _ in EXPECTED[architecture])
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "support.ptx", str(architecture), *works]
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.parametrize("architecture", EXPECTED)
def test_tensor_cores_wide_loads_and_no_spills(architecture):
    report = compiled(architecture)
    for (work, kernel), starts in EXPECTED[architecture].items():
        instructions = report[work][kernel]["instructions"]
        for start in starts:
            assert any(each.startswith(start) for each in instructions), (work, kernel, start)
    for work, kernels in report.items():
        for name, kernel in kernels.items():
            assert kernel["stack"] == 0, (work, name)
            assert kernel["shared"] <= SHARED_BYTES[architecture], (work, name)
    assert architecture < 90 or report["many fp8"]["staged"]["promotes"]
    conversions = [i for i in report["one int4"]["one_row"]["instructions"] if "cvt.rn.f32" in i]
    assert not conversions
