"""How soon a new process answers from a checkpoint of a Llama, and in how much memory. Linux only.

    python scripts/measure_start.py CHECKPOINT [command] [load] [first-load] [workers] [decode]

command     `bitlathe generate`, over a process that only imports the libraries and the tokenizer
load        loading and the first token after those imports, and the peak memory above them
first-load  the same while the weights have no packed copy yet, and with copies turned off
workers     the memory of three processes that have each written a token
decode      tokens/s on the packed copy, over that on weights in the process's own memory

Run it twice: the first run also compiles kernels and traces the model.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

IMPORTS = """
import sys, torch, transformers
transformers.LlamaForCausalLM
transformers.logging.disable_progress_bar()
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
"""
FIRST_TOKEN = f"""{IMPORTS}
import json, time

def bytes_in(file, field):
    text = open("/proc/self/" + file).read()
    return 1024 * int(text.partition(field + ":")[2].split()[0])

before, own_before = bytes_in("status", "VmRSS"), bytes_in("smaps_rollup", "Pss_Anon")
times = [time.perf_counter()]
import bitlathe as bl
times.append(time.perf_counter())
model = bl.compile(bl.load(sys.argv[1]))
times.append(time.perf_counter())
model.generate(**tokenizer("Hello", return_tensors="pt"), max_new_tokens=1)
times.append(time.perf_counter())
found = {{
    "import": times[1] - times[0],
    "load": times[2] - times[1],
    "first token": times[3] - times[2],
    "all": times[3] - times[0],
    "peak": (bytes_in("status", "VmHWM") - before) / model.get_memory_footprint(),
    "own": (bytes_in("smaps_rollup", "Pss_Anon") - own_before) / model.get_memory_footprint(),
}}
print(json.dumps(found), flush=True)
sys.stdin.read()
"""


def seconds_of(*arguments: str) -> float:
    started = perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return perf_counter() - started


def command(folder: str, rounds: int) -> None:
    ours = "-m", "bitlathe", "generate", folder, "Hello", "-n", "4", "--compile"
    pairs = [(seconds_of(*ours), seconds_of("-c", IMPORTS, folder)) for _ in range(rounds)]
    generate, imports = map(median, zip(*pairs, strict=True))
    print(f"generate: {generate:.2f} s, {generate / imports:.2f} times the imports' {imports:.2f}")


def start_worker(folder: str, **variables: str) -> subprocess.Popen[str]:
    """It prints its figures, and stays until its input is closed."""
    arguments, pipe = [sys.executable, "-c", FIRST_TOKEN, folder], subprocess.PIPE
    return subprocess.Popen(
        arguments, env=os.environ | variables, stdin=pipe, stdout=pipe, text=True
    )


def figures_of(folder: str, **variables: str) -> dict[str, float]:
    return dict(json.loads(start_worker(folder, **variables).communicate()[0]))


def show(label: str, runs: list[dict[str, float]]) -> None:
    found = {name: median(run[name] for run in runs) for name in runs[0]}
    peak, own = found.pop("peak"), found.pop("own")
    times = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in found.items())
    print(f"{label}: {times}; over the weights, peak {peak:.2f}, of which {own:.2f} is unshared")


def load(folder: str, rounds: int) -> None:
    show("with a packed copy", [figures_of(folder) for _ in range(rounds)])


def first_load(folder: str, rounds: int) -> None:
    from bitlathe.jit.settings import cache_folder

    def making_a_copy() -> dict[str, float]:
        with tempfile.TemporaryDirectory(dir=cache_folder().parent) as cache:
            for entry in cache_folder().iterdir():
                if entry.suffix in (".kernel", ".alias", ".plan"):
                    Path(cache, entry.name).symlink_to(entry)
            return figures_of(folder, BITLATHE_CACHE_DIR=cache)

    show("making the copy", [making_a_copy() for _ in range(rounds)])
    show("without one", [figures_of(folder, BITLATHE_WEIGHT_CACHE_MB="0") for _ in range(rounds)])


def workers(folder: str, _: int) -> None:
    import psutil

    processes = []
    for count in (1, 2, 3):
        processes.append(process := start_worker(folder))
        assert process.stdout is not None and process.stdout.readline()
        total = sum(psutil.Process(each.pid).memory_full_info().pss for each in processes)
        print(f"{count} worker(s): {total / 1e9:.2f} GB in all")
    for process in processes:
        process.communicate()


def decode(folder: str, rounds: int) -> None:
    from unittest.mock import patch

    import torch

    import bitlathe as bl
    from bitlathe.bench.language import decode_rate

    mapped = bl.compile(bl.load(folder), speculate=False)
    with patch.dict(os.environ, BITLATHE_WEIGHT_CACHE_MB="0"):
        own = bl.compile(bl.load(folder), speculate=False)
    ids = torch.arange(1, 17)[None]
    pairs = [[decode_rate(model, ids, 12) for model in (mapped, own)] for _ in range(3 * rounds)]
    rate, ratio = median(x for x, _ in pairs), median(x / y for x, y in pairs)
    print(f"decode on the packed copy: {rate:.1f} tokens/s, {ratio:.2f} times that in own memory")


def main() -> None:
    parts = {x.__name__.replace("_", "-"): x for x in (command, load, first_load, workers, decode)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("checkpoint")
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options.checkpoint, options.rounds)


if __name__ == "__main__":
    main()
