"""Running a model on sample batches, to learn what each weight is multiplied by.

A stack of blocks is calibrated one block at a time, and only that block's float weights have to be
in memory. Where weights get under 8 bits, the batches go through the blocks twice: through the
float ones, and through those already quantized. Each layer is then fitted to give the float
model's outputs from the inputs that it will really get.

For the other weights the whole float model runs, once for as many as have statistics that fit in
memory together, and stops as soon as it is past those.
"""

import math
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bitlathe.compat.torch import autocast_off
from bitlathe.fit.inputs import Inputs, bytes_for
from bitlathe.formats.catalog import number_named
from bitlathe.formats.scheme import Scheme
from bitlathe.models.batches import Batch, call, in_eval_mode
from bitlathe.models.checkpoints.deferred import Deferred, read
from bitlathe.models.sites import Site
from bitlathe.models.stacks import Outputs, Stack, likely_stacks, recorded
from bitlathe.models.watching import Watched, Watching
from bitlathe.models.wording import first_and_more, trying_to
from bitlathe.nn._recurrent_stack import FusedRecurrence
from bitlathe.nn._weight import QuantizedWeight

Schemes = Mapping[Site, Scheme]
Fit = Callable[[Site, Scheme, list[Inputs] | None], QuantizedWeight]  # with each matrix's inputs
Calibrator = Callable[[Schemes, Fit], None]  # calls `fit` once for each site, in any order
Run = Callable[[], object]  # the model or one of its blocks, on one batch
Receive = Callable[[Site, int, Callable[[], Tensor]], None]  # as `Watched.receive`, with the site
_Gathered = dict[Site, list[Inputs]]
_Rows = dict[tuple[Site, int], deque[Tensor]]  # what each matrix met, in order

# Statistics may take this share of the model's size at a time, so the passes are always few.
_SHARE_OF_MODEL = 1 / 4
_SMALLEST_ALLOWANCE = 256 << 20
_MOST_TURNS = 6  # in which a block's layers follow one another; each runs the block twice more
_ALIKE = 0.05  # a relative difference that rounding to bfloat16 stays under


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


def uncalibrated(schemes: Schemes, fit: Fit) -> None:
    for site, scheme in schemes.items():
        fit(site, scheme, None)


def calibrated(model: nn.Module, batches: Sequence[Batch], schemes: Schemes, fit: Fit) -> None:
    size = sum(parameter.numel() * parameter.itemsize for parameter in model.parameters())
    work = _Work(dict(schemes), fit, max(_SMALLEST_ALLOWANCE, size * _SHARE_OF_MODEL), [])
    likely = [stack for stack in likely_stacks(model) if _suits(work.inside(stack.path))]
    with evaluating(model):
        stacks = recorded(model, likely, batches)
        while stacks:
            work.do_stack(stacks.pop(0))
        work.do_whole(work.inside(""), [partial(call, model, batch) for batch in batches])
    for site in list(work.left):
        with _reading([site]):
            work.finish(site, None)
    if work.unseen:
        warnings.warn(
            f"calibration saw no inputs for {first_and_more(work.unseen)}: quantized without it",
            stacklevel=4,
        )


class _Pair(NamedTuple):
    """One batch in one block."""

    exact: Callable[[], Outputs]  # on the float model's inputs
    ours: Callable[[], Outputs]  # on those from the quantized blocks
    uses: Counter[Site]
    outputs: Outputs  # the float model's


@dataclass
class _Work:
    left: dict[Site, Scheme]
    fit: Fit
    allowance: float  # bytes of statistics
    unseen: list[str]

    def inside(self, path: str) -> list[Site]:
        """The weights left that can use inputs, and that the model has only in this module."""
        prefix = f"{path}." if path else ""
        within = (s for s in self.left if all(place.key.startswith(prefix) for place in s.places))
        return [site for site in within if _can_use_inputs(site)]

    def do_whole(self, sites: list[Site], runs: Sequence[Run]) -> None:
        """From the float model's inputs. The first pass runs to the end, and counts the uses."""
        uses: list[Counter[Site]] = []
        with _reading(sites):
            for some in _fitting(sites, self.allowance):
                inputs = {site: self._blank_inputs(site) for site in some}
                for index, run in enumerate(runs):
                    if index == len(uses):
                        uses.append(self._watch(run, sites, partial(_add, inputs)))
                    elif expected := sum(uses[index][site] for site in some):
                        self._watch(run, some, partial(_add, inputs), stop_after=expected)
                for site in some:
                    own = inputs.pop(site)
                    self.finish(site, own if any(count[site] for count in uses) else None)

    def do_stack(self, stack: Stack) -> None:
        schemes = (self.left[site] for site in self.inside(stack.path))
        follows = any(number_named(scheme.weights).bits < 8 for scheme in schemes)
        floats: list[Outputs] = [[] for _ in stack.calls]
        ours = floats
        for path, calls in stack.steps():
            sites, outputs = self.inside(path), dict[int, Outputs]()
            runs = [partial(each, x) for each, x in zip(calls, floats, strict=True)]
            keeping = [partial(_keep, outputs, *pair) for pair in enumerate(runs)]
            if follows:
                with _reading(sites):
                    turns, uses = self._turns(sites, keeping)
                    our_runs = (partial(each, x) for each, x in zip(calls, ours, strict=True))
                    pairs = map(_Pair, runs, our_runs, uses, outputs.values())
                    ours = self._follow(sites, turns, list(pairs))
            elif sites:
                self.do_whole(sites, keeping)
            else:
                for run in keeping:
                    run()
            floats = list(outputs.values())

    def _turns(
        self, sites: list[Site], runs: Sequence[Run]
    ) -> tuple[list[list[Site]], list[Counter[Site]]]:
        """The weights in their order of use, with those together that read the same tensor.

        And for each run, how often it uses each.
        """
        sources: dict[Site, int] = {}
        latest, number = torch.empty(0), 0

        def note(site: Site, _: int, rows: Callable[[], Tensor]) -> None:
            nonlocal latest, number
            if (met := rows()).data_ptr() != latest.data_ptr():
                latest, number = met, number + 1
            sources.setdefault(site, number)

        uses = [self._watch(run, sites, note) for run in runs]
        sets = [list(same) for _, same in groupby(sources, sources.__getitem__)]
        step = len(sets) // (_MOST_TURNS + 1) + 1
        turns = (chain(*sets[start : start + step]) for start in range(0, len(sets), step))
        return [some for turn in turns for some in _fitting(turn, self.allowance / 2)], uses

    def _follow(
        self, sites: list[Site], turns: list[list[Site]], pairs: list[_Pair]
    ) -> list[Outputs]:
        """Quantize a block's weights turn by turn. Returns its outputs after that."""
        done: dict[Site, Tensor] = {}
        for turn in turns:
            inputs = {site: self._blank_inputs(site) for site in turn}
            with _replacing(done):
                is_last = turn == turns[-1][:1] and self._adds_to_output(turn[0], pairs)
            for pair in pairs:
                (self._add_misses if is_last else self._add_drift)(inputs, pair, done)
            for site in turn:
                done[site] = self.finish(site, inputs.pop(site)).dequantize()
        for site in sites:
            if site not in done:
                self.finish(site, None)
        with _replacing(done):
            return [pair.ours() for pair in pairs]

    def _add_drift(self, inputs: _Gathered, pair: _Pair, done: dict[Site, Tensor]) -> None:
        if expected := sum(pair.uses[site] for site in inputs):
            exact: _Rows = defaultdict(deque)
            self._watch(pair.exact, inputs, partial(_note, exact), expected)
            with _replacing(done):
                self._watch(pair.ours, inputs, partial(_add, inputs, exact=exact), expected)

    def _add_misses(self, inputs: _Gathered, pair: _Pair, done: dict[Site, Tensor]) -> None:
        ((site, (own,)),) = inputs.items()
        with _replacing(done):
            rows, output = self._rows_and_output(site, pair.ours)
        with trying_to("calibrate", site.main.name):
            own.add(rows, misses=(pair.outputs[0].float() - output).reshape(len(rows), -1))

    def _adds_to_output(self, site: Site, pairs: list[_Pair]) -> bool:
        """Whether the block's output is this layer's plus something else, as in a residual stream.

        The layer can then make up for errors in that too.
        """
        weight, arrangement = site.main.value(), site.arrangement()
        is_single = all(p.uses[site] == 1 and isinstance(p.outputs[0], Tensor) for p in pairs)
        if not is_single or len(arrangement.stored) > 2:
            return False
        rows, output = self._rows_and_output(site, pairs[0].ours)
        own = rows.float() @ arrangement.to_stored(weight.detach()).float().T
        if own.numel() != output.numel():
            return False
        with _replacing({site: torch.zeros_like(weight)}):
            without = pairs[0].ours()[0]
        return bool(((output - without).reshape(own.shape) - own).norm() < _ALIKE * own.norm())

    def _rows_and_output(self, site: Site, run: Callable[[], Outputs]) -> tuple[Tensor, Tensor]:
        met: _Rows = defaultdict(deque)
        outputs: dict[int, Outputs] = {}
        self._watch(partial(_keep, outputs, 0, run), [site], partial(_note, met))
        return torch.cat([*met[site, 0]]), outputs[0][0]

    def finish(self, site: Site, inputs: list[Inputs] | None) -> QuantizedWeight:
        """A weight that is given no inputs cannot be static."""
        if inputs is None and _can_use_inputs(site):
            self.unseen.append(site.main.name)
        scheme = self.left.pop(site)
        keeps_static = _has_range(inputs) or isinstance(site.main.value(), QuantizedWeight)
        return self.fit(site, scheme if keeps_static else replace(scheme, static=False), inputs)

    def _blank_inputs(self, site: Site) -> list[Inputs]:
        (format, prior), stack = site.settled(self.left[site]), site.arrangement().stored[:-2]
        return [Inputs(format.rotation, prior.column_scales) for _ in range(math.prod(stack))]

    def _watch(
        self, run: Run, sites: Iterable[Site], receive: Receive, stop_after: int | None = None
    ) -> Counter[Site]:
        """Returns how often each weight was used."""
        uses: Counter[Site] = Counter()

        def count(site: Site, matrix: int, rows: Callable[[], Tensor]) -> None:
            uses[site] += 1
            receive(site, matrix, rows)
            if uses.total() == stop_after:
                raise _PastTheWeights

        watched = [Watched(s.main.value(), s.arrangement(), partial(count, s)) for s in sites]
        with suppress(_PastTheWeights), Watching(watched):
            run()
        return uses


class _PastTheWeights(BaseException):
    """Not an Exception, which the model's own code might catch."""


def _keep(outputs: dict[int, Outputs], index: int, run: Callable[[], Outputs]) -> None:
    outputs[index] = run()


def _note(exact: _Rows, site: Site, matrix: int, rows: Callable[[], Tensor]) -> None:
    exact[site, matrix].append(rows())


def _add(
    inputs: _Gathered,
    site: Site,
    matrix: int,
    get_rows: Callable[[], Tensor],
    exact: _Rows | None = None,
) -> None:
    if site not in inputs:
        return
    own, rows, waiting = inputs[site][matrix], get_rows(), exact and exact[site, matrix]
    with trying_to("calibrate", site.main.name):
        if rows.shape[1] == site.arrangement().stored[-1]:
            own.add(rows, waiting.popleft() if waiting else None)
        else:
            own.widen_range(rows)


@contextmanager
def _replacing(values: Mapping[Site, Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        for site, value in values.items():
            for place in site.places:
                parameters = place.module._parameters
                stack.callback(parameters.__setitem__, place.attribute, parameters[place.attribute])
                parameters[place.attribute] = nn.Parameter(value, requires_grad=False)
        yield


def _reading(sites: Iterable[Site]) -> AbstractContextManager[None]:
    """Those of the weights that are still in their files are in memory for the while."""
    values = {site: site.main.value() for site in sites}
    return _replacing({site: read(x) for site, x in values.items() if isinstance(x, Deferred)})


def _suits(sites: list[Site]) -> bool:
    """The feature maps of all batches together would be too large to keep between blocks."""
    are_held = all(p.attribute in p.module._parameters for site in sites for p in site.places)
    return bool(sites) and are_held and all(s.arrangement().use.kind == "rows" for s in sites)


def _has_range(inputs: list[Inputs] | None) -> bool:
    """Only whole rows can be rotated, and a transposed convolution gives none."""
    return any(own.count or own.rotation is None for own in inputs or ())


def _can_use_inputs(site: Site) -> bool:
    """Feedback trades single weights' accuracy for that of products, which would hurt a lookup."""
    return site.has_floats() and not any(place.kind.lookup for place in site.places)


def _fitting(sites: Iterable[Site], allowance: float) -> Iterator[list[Site]]:
    """Runs of them whose statistics take no more than this, or else single ones."""
    some: list[Site] = []
    held = 0
    for site in sites:
        *stack, _, columns = site.arrangement().stored
        needed = math.prod(stack) * bytes_for(columns)
        if some and held + needed > allowance:
            yield some
            some, held = [], 0
        some.append(site)
        held += needed
    if some:
        yield some
