"""What later versions must keep. Adding a name here makes a promise; removing one breaks it."""

import inspect
import re

import pytest
import torch
from torch import nn
from typer.main import get_command

import bitlathe as bl
from bitlathe.cli import app
from support.manual import PAGES, text_of

EXPORTS = {
    bl: "BitlatheConfig QTensor QType QWeight Scheme UnsupportedError blas compare compile "
    "dequantize explain limit_isa load merge_adapters nn ops quantize quantize_dynamic report "
    "round_gradients save",
    bl.nn: "Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d Embedding GRU "
    "GRUCell LSTM LSTMCell Linear RNN RNNCell",
    bl.ops: "conv2d elementwise embedding filter_from_layout filter_to_layout from_layout linear "
    "to_layout",
    bl.blas: "asum axpy copy dot dotc gemm iamax iamin nrm2 rot rotg rotm rotmg scal swap",
}
PARAMETERS = {
    bl.quantize: "model scheme layers calibration budget max_error progress",
    bl.compile: "model cache speculate skip_padding",
    bl.compare: "original quantized batches logits",
    bl.save: "model folder overwrite extras",
    bl.load: "folder model device_mesh trust_remote_code dtype",
    bl.Scheme: "weights matmul group_size offset svd_rank hadamard codebook static",
    bl.BitlatheConfig: "scheme layers",
    bl.QType: "dtype scale zero_point",
    bl.ops.linear: "x weight bias",
    bl.ops.conv2d: "x w bias stride padding dilation groups activation layout flip out_type",
    bl.blas.gemm: "a b c alpha beta compute out_dtype",
}
BASIC = "--scheme -s --matmul --group-size --layer --dtype --trust-remote-code"
REFINED = (
    f"{BASIC} --calibration --self-calibrate --calibration-tokens --budget --max-error --svd-rank "
    "--hadamard --codebook --static --files --data --text --tokens --threads --json"
)
SAMPLING = "--max-new-tokens -n --temperature --top-k --top-p --min-p --repetition-penalty --seed"
FLAGS = {
    "quantize": f"{REFINED} --output -o --no-compare",
    "compare": f"{REFINED} --plot",
    "generate": f"{BASIC} {SAMPLING} --raw --compile --threads",
    "chat": f"{BASIC} {SAMPLING} --system --compile --threads",
    "serve": f"{BASIC} --port --host --api-key --context --slots --queue --compile --threads",
    "explain": f"{BASIC} --report --profile --threads --json",
    "info": "--check --json",
    "bench": "--model --patience --peer --device --threads --json",
}


def members(value):
    """The public ones that bitlathe adds to what it inherits."""
    ours = [kind for kind in type(value).__mro__ if kind.__module__.startswith("bitlathe")]
    names = {name for holder in (value, *ours) for name in getattr(holder, "__dict__", ())}
    return " ".join(sorted(name for name in names if not name.startswith("_")))


@pytest.mark.parametrize("module", EXPORTS, ids=lambda module: module.__name__)
def test_exports(module):
    assert sorted(module.__all__) == EXPORTS[module].split()
    assert all(hasattr(module, name) for name in module.__all__)


@pytest.mark.parametrize("function", PARAMETERS, ids=lambda function: function.__name__)
def test_parameters(function):
    assert list(inspect.signature(function).parameters) == PARAMETERS[function].split()


def test_members():
    with bl.limit_isa("reference"):
        layer, qtype = bl.quantize(nn.Linear(4, 4)), bl.QType("qint8", 1.0)
        (choice,) = bl.explain(layer, torch.ones(4))
        codes, weight = qtype.quantize(torch.ones(4)), bl.QWeight.from_float(torch.ones(4, 4))
    report = bl.report(layer)
    assert members(layer.weight) == "dequantize"
    assert members(choice) == "kernel op problem rejected target"
    assert members(report) == "float_nbytes nbytes"
    assert (
        members(report[0]) == "error float_nbytes format kind name nbytes reason scheme shape tied"
    )
    assert members(weight) == "dequantize device dtype from_float nbytes scheme shape to"
    assert members(qtype) == "dtype from_range quantize scale zero_point"
    assert members(codes) == "codes dequantize device nbytes qtype requantize shape to"


def test_flags_and_that_the_manual_has_each():
    found = {
        name: {flag for option in command.params for flag in option.opts if flag.startswith("-")}
        for name, command in get_command(app).commands.items()
    }
    assert found == {name: set(flags.split()) for name, flags in FLAGS.items()}
    documented = set(re.findall(r"-[\w-]+", " ".join(map(text_of, PAGES))))
    assert set().union(*found.values()) <= documented
