"""Running the float model on sample batches, to learn what each weight is multiplied by.

The model is only read. It runs once for each block of layers whose statistics fit in memory
together, and stops as soon as it is past that block.
"""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from bitlathe.compat.torch import autocast_off
from bitlathe.fit.inputs import Inputs, bytes_for
from bitlathe.formats.scheme import Scheme
from bitlathe.models.batches import Batch, call, in_eval_mode
from bitlathe.models.sites import Site
from bitlathe.models.watching import Watched, Watching
from bitlathe.models.wording import first_and_more, trying_to
from bitlathe.nn._recurrent_stack import FusedRecurrence
from bitlathe.nn._weight import QuantizedWeight

Job = tuple[Site, Scheme]
CalibratedJob = tuple[Site, Scheme, list[Inputs] | None]  # with the inputs of each matrix
Calibrator = Callable[[Sequence[Job]], Iterator[CalibratedJob]]

# A block's statistics may take this share of the model's size, so the passes are always few.
_SHARE_OF_MODEL = 1 / 4
_SMALLEST_ALLOWANCE = 256 << 20


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout or updates to running statistics, and in operators that can be watched."""
    with ExitStack() as stack:
        stack.enter_context(in_eval_mode(model))
        fused_attention = torch.backends.mha.get_fastpath_enabled()
        stack.callback(torch.backends.mha.set_fastpath_enabled, fused_attention)
        torch.backends.mha.set_fastpath_enabled(False)
        if any(isinstance(module, nn.RNNBase | nn.RNNCellBase) for module in model.modules()):
            stack.enter_context(FusedRecurrence())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(autocast_off())
        stack.enter_context(torch.no_grad())
        yield


def uncalibrated(jobs: Sequence[Job]) -> Iterator[CalibratedJob]:
    return ((site, scheme, None) for site, scheme in jobs)


def calibrated(
    model: nn.Module, batches: Sequence[Batch] | None, jobs: Sequence[Job]
) -> Iterator[CalibratedJob]:
    """Each job in turn. A weight that is given no inputs cannot be static."""
    if batches is None:
        yield from uncalibrated(jobs)
        return
    recorder = _Recorder(model, [site for site, _ in jobs if _can_use_inputs(site)], batches)
    size = sum(parameter.numel() * parameter.itemsize for parameter in model.parameters())
    unseen = []
    for block in _blocks(jobs, max(_SMALLEST_ALLOWANCE, size * _SHARE_OF_MODEL)):
        recorded = recorder.record([job for job in block if _can_use_inputs(job[0])])
        for site, scheme in block:
            inputs = recorded.pop(site, None)
            if inputs is None and _can_use_inputs(site):
                unseen.append(site.main.name)
            keeps_static = _has_range(inputs) or isinstance(site.main.value(), QuantizedWeight)
            yield site, scheme if keeps_static else replace(scheme, static=False), inputs
    if unseen:
        warnings.warn(
            f"calibration saw no inputs for {first_and_more(unseen)}: quantized without it",
            stacklevel=4,
        )


class _PastTheBlock(BaseException):
    """Not an Exception, which the model's own code might catch."""


@dataclass
class _Recorder:
    model: nn.Module
    sites: list[Site]
    batches: Sequence[Batch]
    # For each batch, how often each weight is used. The first pass runs to the end and counts.
    uses: list[Counter[Site]] = field(default_factory=list)

    def record(self, block: list[Job]) -> dict[Site, list[Inputs]]:
        """For those weights that the batches reach."""
        inputs = {site: _blank_inputs(site, scheme) for site, scheme in block}
        for index, batch in enumerate(self.batches if block else ()):
            if index == len(self.uses):
                self.uses.append(self._run(batch, inputs, stop_after=None))
            elif expected := sum(self.uses[index][site] for site in inputs):
                self._run(batch, inputs, stop_after=expected)
        return {site: own for site, own in inputs.items() if any(u[site] for u in self.uses)}

    def _run(
        self, batch: Batch, inputs: dict[Site, list[Inputs]], stop_after: int | None
    ) -> Counter[Site]:
        uses: Counter[Site] = Counter()

        def receive(site: Site, matrix: int, rows: Callable[[], Tensor]) -> None:
            uses[site] += 1
            if site in inputs:
                _add(site, inputs[site][matrix], rows())
            if uses.total() == stop_after:
                raise _PastTheBlock

        sites = self.sites if stop_after is None else inputs
        watched = [Watched(s.main.value(), s.arrangement(), partial(receive, s)) for s in sites]
        with evaluating(self.model), suppress(_PastTheBlock), Watching(watched):
            call(self.model, batch)
        return uses


def _add(site: Site, inputs: Inputs, rows: Tensor) -> None:
    with trying_to("calibrate", site.main.name):
        if rows.shape[1] == site.arrangement().stored[-1]:
            inputs.add(rows)
        else:
            inputs.widen_range(rows)


def _has_range(inputs: list[Inputs] | None) -> bool:
    """Only whole rows can be rotated, and a transposed convolution gives none."""
    return any(own.count or own.rotation is None for own in inputs or ())


def _blank_inputs(site: Site, scheme: Scheme) -> list[Inputs]:
    (format, prior), stack = site.settled(scheme), site.arrangement().stored[:-2]
    return [Inputs(format.rotation, prior.column_scales) for _ in range(math.prod(stack))]


def _can_use_inputs(site: Site) -> bool:
    """Feedback trades single weights' accuracy for that of products, which would hurt a lookup."""
    return site.has_floats() and not any(place.kind.lookup for place in site.places)


def _blocks(jobs: Sequence[Job], allowance: float) -> Iterator[list[Job]]:
    block: list[Job] = []
    held = 0
    for site, scheme in jobs:
        *stack, _, columns = site.arrangement().stored
        needed = math.prod(stack) * bytes_for(columns) * _can_use_inputs(site)
        if block and held + needed > allowance:
            yield block
            block, held = [], 0
        block.append((site, scheme))
        held += needed
    yield block
