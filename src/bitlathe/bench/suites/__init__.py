"""The benchmark suites. A suite is one module here: a docstring, and `run(options)`."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from bitlathe.bench.results import Result
from bitlathe.integrations.pretrained import Pretrained, load
from bitlathe.integrations.source import Source

SCHEMES = ("int8", "int4")
PEERS = ("bf16", "onnxruntime", "openvino", "llama.cpp")


@dataclass(frozen=True)
class Options:
    model: str | None = None  # a hub name or folder, in place of the suite's own
    patience: float = 1.0  # multiplies the time spent on each measurement
    step: Callable[[str], AbstractContextManager[object]] = nullcontext  # announces a long wait
    peers: tuple[str, ...] = PEERS  # those to race against, in the `compiled` suite

    def float_model(self, usual: str, *, head: bool = True) -> Pretrained:
        """The model that the user named, or else the suite's usual one."""
        source = Source.find(self.model or usual)
        source.require_float()
        return load(source, head=head)


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def run(name: str, options: Options) -> Iterator[Result]:
    """Yield a suite's results as they are measured."""
    suite = importlib.import_module(f"{__name__}.{name}")
    torch.manual_seed(0)
    results: Iterator[Result] = torch.no_grad()(suite.run)(options)
    return results
