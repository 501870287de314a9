"""Two real processes under torchrun, on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from typer.testing import CliRunner

import bitlathe as bl
from bitlathe.cli import app
from tiny_models import TOKENS, causal_model, error

EXACT = {"matmul": "dequantize"}  # other routes round each rank's activations on their own
MODELS = {  # 96 features are cut at 48, inside a group of 32
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "vocab_size": 127}, "int4"),
    "tied": ("qwen3", {"tie_word_embeddings": True, "head_dim": 16}, bl.Scheme("int8", **EXACT)),
    "fused": ("phi3", {}, bl.Scheme("int5", hadamard=True, svd_rank=2, **EXACT)),
    "experts": ("mixtral", {"num_local_experts": 2}, bl.Scheme("int8", **EXACT)),
}
REFUSED = {
    "one head": ("llama", {"num_key_value_heads": 1}, "int8"),
    "no plan": ("gpt2", {}, "int8"),
}


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return str(a.getsockname()[1]), str(b.getsockname()[1])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    causal_model(num_hidden_layers=2).save_pretrained(folder / "source", max_shard_size="80KB")
    models = {}
    for name, (kind, options, scheme) in (MODELS | REFUSED).items():
        model = causal_model(kind, **options)
        for bias in (value for key, value in model.named_parameters() if key.endswith("bias")):
            nn.init.normal_(bias, std=0.02)
        models[name] = bl.quantize(
            model, scheme, layers={"*.v_proj": None} if name == "llama" else {}
        )
        bl.save(model, folder / "saved" / name)
    own = nn.Sequential(nn.Linear(64, 101), nn.GELU(), nn.Linear(101, 32))
    models["own"] = bl.quantize(own, bl.Scheme("int4", **EXACT))
    bl.save(own, folder / "mlp")
    bl.save(models["tied"], folder / "llama-int8")  # the name that the manual loads

    port, spare = free_ports()
    here = Path(__file__).parent
    paths = os.pathsep.join([str(here.parent), str(Path(bl.__file__).parents[1])])
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    process = subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *launch,
            here / "two_ranks.py",
            folder,
            spare,
        ],
        env=os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": loopback},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (folder / "rank1.pt").exists(), process.stderr
    ranks = [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]
    return SimpleNamespace(folder=folder, models=models, ranks=ranks, process=process)


def quantize_alone(run, output):
    arguments = [str(run.folder / "source"), "-o", str(run.folder / output), "-s", "int4"]
    assert CliRunner().invoke(app, ["quantize", *arguments, "--no-compare"]).exit_code == 0


def results(run, name):
    if name in ("tp_plan", "unsaved") and name not in run.ranks[0]:
        pytest.skip("transformers would run the ranks on this machine's accelerator")
    return [rank[name] for rank in run.ranks]


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_workers_divide_the_shards_and_write_what_one_process_does(run):
    quantize_alone(run, "alone")
    assert files_in(run.folder / "together") == files_in(run.folder / "alone")
    first, second = (rank["job"][1] for rank in run.ranks)
    shards = [sorted(load_file(file)) for file in sorted(run.folder.glob("alone/*.safetensors"))]
    assert (first, second) == (shards[::2], shards[1::2])
    assert run.process.stdout.count("Wrote") == 1


def test_a_dead_worker_ends_the_job_and_one_process_can_finish_it(run):
    assert run.process.returncode != 0
    assert run.ranks[0]["death"][0] == 1
    assert "error: another worker has died" in run.process.stderr
    assert len(list(run.folder.glob("killed/*.safetensors"))) == 3
    assert not list(run.folder.glob("killed/*.json"))
    quantize_alone(run, "killed")
    assert files_in(run.folder / "killed") == files_in(run.folder / "together")


@pytest.mark.parametrize("name", [*MODELS, "tp_plan"])
def test_two_ranks_give_the_answer_and_the_gradients_of_one(run, name):
    model = run.models.get(name, run.models["llama"])
    model.zero_grad()
    inputs = model.get_input_embeddings()(TOKENS).detach().requires_grad_()
    logits = model(inputs_embeds=inputs).logits
    logits.square().sum().backward()
    gradients = {"input": inputs.grad, **{k: v.grad for k, v in model.named_parameters()}}
    tolerance = 0.01 if model is run.models["llama"] else 1e-5
    first, second = results(run, name)
    assert isinstance(first, dict), first
    assert error(first["logits"], logits) < tolerance
    for key, gradient in first["gradients"].items():
        assert error(gradient, gradients[key]) < 2 * tolerance, key
    assert torch.equal(first["logits"], second["logits"])
    assert torch.equal(first["tokens"], second["tokens"])


@pytest.mark.parametrize("name", ["llama", "tp_plan"])
def test_each_rank_holds_its_share(run, name):
    first, second = (result["shapes"] for result in results(run, name))
    assert (first["lm_head"], second["lm_head"]) == ((63, 64), (64, 64))
    shares = {"q_proj": (32, 64), "v_proj": (16, 64), "o_proj": (64, 32), "up_proj": (48, 64)}
    shares["down_proj"] = (64, 64)  # the group that the cut runs through is on both ranks
    for shapes in (first, second):
        assert shares.items() <= {k.rpartition(".")[2]: v for k, v in shapes.items()}.items()


def test_the_snippet_of_the_manual(run):
    expected = run.models["tied"](torch.tensor([[1, 2, 3]])).logits
    for logits in results(run, "manual"):
        assert isinstance(logits, torch.Tensor), logits
        assert error(logits, expected) < 1e-5


def test_any_model_with_a_plan_and_features_that_do_not_halve(run):
    expected = run.models["own"](torch.ones(3, 64))
    assert all(error(rank["own"], expected) < 1e-5 for rank in run.ranks)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("one head", "2 ranks cannot share its 1 attention heads"),
        ("no plan", "GPT2LMHeadModel has no tensor-parallel plan"),
        ("unsaved", "only from a saved checkpoint"),
        ("save", "cannot be saved"),
        ("torch", "device_mesh="),
    ],
)
def test_refusals(run, name, cause):
    assert all(cause in message for message in results(run, name)), run.ranks[0][name]
