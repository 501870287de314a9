"""Run by torchrun for test_two_ranks.py. Starting costs seconds, so one pair does everything."""

import os
import signal
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import bitlathe as bl
from bitlathe.cli import app
from bitlathe.models.checkpoints import unfinished
from support.manual import ON_TWO_RANKS, program_of
from tiny_models import TOKENS, mlp

FOLDER, SPARE_PORT, RANK = Path(sys.argv[1]), sys.argv[2], int(os.environ["RANK"])
found = {}


def attempt(name, task):
    try:
        found[name] = task()
    except Exception as error:
        found[name] = f"{type(error).__name__}: {error}"
    torch.save(found, FOLDER / f"rank{RANK}.pt")


def quantize(output, die_at=None):
    written = []

    def write(path, tensors):
        write_tensors(path, tensors)
        written.append(sorted(tensors))
        if len(written) == die_at:
            os.kill(os.getpid(), signal.SIGKILL)

    unfinished.write_tensors = write
    arguments = ["quantize", str(FOLDER / "source"), "-o", str(FOLDER / output), "-s", "int4"]
    return app([*arguments, "--no-compare"], standalone_mode=False), written


def run_language_model(model):
    inputs = model.get_input_embeddings()(TOKENS).detach().requires_grad_()
    logits = model(inputs_embeds=inputs).logits
    logits.square().sum().backward()
    norms = {k: v.grad for k, v in model.named_parameters() if "norm" in k}
    with torch.inference_mode():
        tokens = model.generate(TOKENS, max_new_tokens=3, do_sample=False)
    shapes = {row.name: row.shape for row in bl.report(model)}
    gradients = {"input": inputs.grad, **norms}
    return {"logits": logits.detach(), "gradients": gradients, "tokens": tokens, "shapes": shapes}


def planned_mlp():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(64, 101), nn.GELU(), nn.Linear(101, 32))
    model.tp_plan = {"0": "colwise", "2": "rowwise"}
    return model


def with_torchs_styles(mesh):
    model = bl.quantize(mlp()[::3], bl.Scheme("int8", matmul="dequantize"))
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "3": RowwiseParallel()})
    return model(torch.ones(3, 64)).detach() + 0


def tensor_parallel():
    mesh = init_device_mesh("cpu", (2,))
    for path in sorted((FOLDER / "saved").iterdir()):
        attempt(path.name, lambda path=path: run_language_model(bl.load(path, device_mesh=mesh)))
    llama, load = FOLDER / "saved/llama", transformers.AutoModelForCausalLM.from_pretrained
    if torch._C._get_accelerator().type == "cpu":  # transformers would put the ranks on any other
        attempt("tp_plan", lambda: run_language_model(load(llama, tp_plan="auto")))
        options = {"tp_plan": "auto", "quantization_config": bl.BitlatheConfig()}
        attempt("unsaved", lambda: load(FOLDER / "source", **options))
    attempt("save", lambda: bl.load(llama, device_mesh=mesh).save_pretrained(FOLDER / "never"))
    x = torch.ones(3, 64)
    attempt("own", lambda: bl.load(FOLDER / "mlp", planned_mlp(), device_mesh=mesh)(x).detach())
    attempt("torch", lambda: with_torchs_styles(mesh))


def from_the_manual():
    """It ends the process group."""
    os.chdir(FOLDER)
    exec(program_of(ON_TWO_RANKS), names := {})
    return names["logits"]


warnings.simplefilter("ignore", FutureWarning)
write_tensors = unfinished.write_tensors
attempt("job", lambda: quantize("together"))

dist.init_process_group("gloo", f"file://{FOLDER / 'store'}", rank=RANK, world_size=2)
tensor_parallel()
dist.barrier()
attempt("manual", from_the_manual)

# The survivor must notice for itself, as it would on another machine than its torchrun's.
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.environ.update(MASTER_PORT=SPARE_PORT, TORCHELASTIC_USE_AGENT_STORE="False")
attempt("death", lambda: quantize("killed", die_at=2 if RANK else None))
