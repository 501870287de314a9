"""Peak memory and time of `bitlathe quantize` and `bl.load`, on Llama-like checkpoints.

    python scripts/measure_large_models.py FOLDER --layers 7 14 --workers 1 2

Each checkpoint is written to FOLDER and deleted afterwards. Seven layers make 3.4 GB.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LOAD = """
import sys, bitlathe as bl, transformers
transformers.LlamaForCausalLM
if sys.argv[1:]:
    bl.load(sys.argv[1])
"""


def write_checkpoint(folder: str, layers: int) -> None:
    """In bfloat16 with the layers of a 7B model. Every weight repeats one random block."""
    import torch
    import transformers

    config = transformers.LlamaConfig(num_hidden_layers=layers, tie_word_embeddings=False)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    block = (0.02 * torch.randn(1 << 20)).bfloat16()
    state = {
        key: block.repeat(-(-value.numel() // len(block)))[: value.numel()].view(value.shape)
        for key, value in model.state_dict().items()
    }
    model.save_pretrained(folder, state_dict=state, max_shard_size="2GB")


def measure(label: str, *arguments: object) -> None:
    """The peak is that of the largest process, mapped files included."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    elapsed, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print(f"{label}: {peak / 1e9:.2f} GB, {elapsed:.0f} s, {cpu:.0f} CPU s", flush=True)


def size_of(folder: Path) -> str:
    return f"{sum(path.stat().st_size for path in folder.iterdir()) / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--layers", type=int, nargs="+", default=[7, 14])
    parser.add_argument("--schemes", nargs="+", default=["int8", "int4"])
    parser.add_argument("--workers", type=int, nargs="+", default=[1])
    parser.add_argument("--only-write", action="store_true", help="write one checkpoint and stop")
    options = parser.parse_args()
    if options.only_write:
        return write_checkpoint(options.folder, options.layers[0])
    measure("imports alone", "-c", LOAD)
    for layers in options.layers:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            source = Path(scratch, "source")  # in a child, or later ones would inherit the peak
            measure("writing", __file__, source, "--only-write", "--layers", layers)
            for scheme in options.schemes:
                for count in options.workers:
                    output = Path(scratch, f"{scheme}-{count}")
                    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={count}"]
                    torchrun += ["--master-addr=127.0.0.1", "--master-port=29517"]
                    command = ["quantize", source, "-o", output, "-s", scheme, "--no-compare"]
                    label = f"{size_of(source)} to {scheme}, {count} worker(s)"
                    measure(label, *torchrun * (count > 1), "-m", "bitlathe", *command)
                measure(f"loading {size_of(output)}", "-c", LOAD, output)
    return None


if __name__ == "__main__":
    main()
