"""Kernel compilation: with an empty cache, for new shapes, and in a second process."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from bitlathe.bench import first_answer
from bitlathe.bench.results import SECONDS, Entry, Result
from bitlathe.bench.suites import SCHEMES, Options

_COMPILED = re.compile(r"^bitlathe: compiled .* in ([\d.]+) s$", re.MULTILINE)
_STAGE = re.compile(rf"(.*?)^{first_answer.STAGE_ENDED} (\S+)$", re.MULTILINE | re.DOTALL)


def run(options: Options) -> Iterator[Result]:
    for scheme in SCHEMES:
        with tempfile.TemporaryDirectory() as cache:
            (first, new_shapes), (second, _) = _stages(scheme, cache), _stages(scheme, cache)
        stages = {"empty cache": first, "new shapes": new_shapes, "second run": second}
        entries = tuple(_entry(name, *stage) for name, stage in stages.items())
        yield Result(f"time spent compiling {scheme} kernels", SECONDS.name, entries)


def _stages(scheme: str, cache: str) -> list[tuple[str, str]]:
    """The log and the duration of each stage of a fresh process."""
    process = subprocess.run(
        [sys.executable, "-m", first_answer.__name__, scheme],
        env={**os.environ, "BITLATHE_CACHE_DIR": cache, "BITLATHE_VERBOSE": "1"},
        capture_output=True,
        text=True,
    )
    if process.returncode:
        last_words = "".join(process.stderr.splitlines()[-1:])
        raise ChildProcessError(f"the timed process failed ({process.returncode}): {last_words}")
    return _STAGE.findall(process.stderr)


def _entry(name: str, log: str, duration: str) -> Entry:
    compilations = [float(seconds) for seconds in _COMPILED.findall(log)]
    figures = {"compilations": len(compilations), "whole_stage_s": float(duration)}
    return Entry(name, sum(compilations), None, figures)
