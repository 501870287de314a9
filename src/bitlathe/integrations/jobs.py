"""Writing a quantized checkpoint shard by shard, with any number of workers and of runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bitlathe.integrations.workers import Workers
from bitlathe.models.checkpoints.saving import Extra
from bitlathe.models.checkpoints.streaming import quantize_later, save_all_but_weights
from bitlathe.models.checkpoints.tensor_files import Pending
from bitlathe.models.checkpoints.unfinished import Unfinished, total_bytes
from bitlathe.models.recipe import Recipe

Progress = Callable[[float, int], None]  # shards written, the current one in part, and of how many

SHARD_BYTES = 512 << 20  # about the most that a kill loses, for each worker
_WEIGHT_FILES = "other or changed weight files"


@dataclass(frozen=True)
class Job:
    model: nn.Module  # it is used up. Its weights may be deferred
    recipe: Recipe
    config: Mapping[str, Any]  # of the source
    files: Sequence[Path]  # the source's weights
    extras: Iterable[Extra] = ()
    version: str = ""  # of bitlathe

    def run(self, folder: Path, workers: Workers, progress: Progress) -> None:
        identity = self._identity()
        state = quantize_later(self.model, self.recipe)
        # Machines may each have their own copy of the source, written at another time.
        shared = workers.each(lambda: identity | {_WEIGHT_FILES: None})
        if any(other != shared[0] for other in shared):
            raise ValueError("the workers were given different models or options")

        output, had_folder = Unfinished(folder), folder.exists()
        resuming = workers.leader(output.exists)
        workers.leader(partial(output.begin, identity))
        shards: dict[str, dict[str, Pending]] = {}
        try:
            workers.each(partial(_require_shared, output))
            save_rest = partial(save_all_but_weights, self.model, output.other_files, self.extras)
            weights, keys = workers.leader(save_rest)
            shards = _divide(weights, {name: state[keys[name]] for name in keys}, len(self.files))
            _write_shards(output, shards, workers, progress)
            workers.leader(partial(output.finish, weights, shards))
        except BaseException as error:  # Ctrl-C too
            # Bad weights fail again on every run. Otherwise what is finished is worth keeping.
            progressed = resuming or any((folder / shard).exists() for shard in shards)
            if workers.is_leader and (not progressed or (shards and isinstance(error, ValueError))):
                output.abandon(list(shards), keep_folder=had_folder)
            raise

    def _identity(self) -> dict[str, Any]:
        """All that the result depends on, each under the words for a difference in it."""
        types = sorted({str(parameter.dtype) for parameter in self.model.parameters()})
        stamps = {(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in self.files}
        return {
            "another version of bitlathe": self.version,
            "another source model": dict(self.config),
            _WEIGHT_FILES: sorted(stamps),
            "other options": [self.recipe.to_json(), types],
        }


def _require_shared(output: Unfinished) -> None:
    if not output.exists():
        raise FileNotFoundError(f"{output.folder} must be one folder that all the workers share")


def _divide(
    weights: str, tensors: dict[str, Pending], fewest: int
) -> dict[str, dict[str, Pending]]:
    """Shards of about one size, whatever the number of workers."""
    total = total_bytes(tensors)
    count = max(fewest, -(-total // SHARD_BYTES))
    ends = accumulate(tensor.nbytes for tensor in tensors.values())
    groups: dict[int, dict[str, Pending]] = {}
    for (name, tensor), end in zip(tensors.items(), ends, strict=True):
        middle = end - tensor.nbytes // 2
        groups.setdefault(middle * count // (total + 1), {})[name] = tensor
    if len(groups) <= 1:
        return {weights: tensors}
    return {
        f"{Path(weights).stem}-{number:05}-of-{len(groups):05}.safetensors": group
        for number, group in enumerate(groups.values(), 1)
    }


def _write_shards(
    output: Unfinished,
    shards: dict[str, dict[str, Pending]],
    workers: Workers,
    progress: Progress,
) -> None:
    """In rounds of one shard each, so that a failure or a death is soon known to all."""

    def find_work() -> list[str]:
        missing = [shard for shard, tensors in shards.items() if not output.has(shard, tensors)]
        output.require_room(sum(total_bytes(shards[shard]) for shard in missing))
        return missing

    def write_one() -> None:
        if workers.rank < len(missing):
            shard, done = missing[workers.rank], len(shards) - len(missing)
            told = _telling(shards[shard], lambda share: progress(done + share, len(shards)))
            output.write(shard, told)

    missing = workers.leader(find_work)
    progress(len(shards) - len(missing), len(shards))
    while missing:
        workers.each(write_one)
        del missing[: workers.count]
        progress(len(shards) - len(missing), len(shards))


def _telling(tensors: dict[str, Pending], tell: Callable[[float], None]) -> dict[str, Pending]:
    """The same tensors. As each is begun, `tell` hears what share of them all is written."""
    written, total = 0, total_bytes(tensors) + 1

    def chunks(tensor: Pending) -> Iterator[Tensor]:
        nonlocal written
        tell(written / total)
        yield from tensor.chunks()
        written += tensor.nbytes

    return {name: replace(each, chunks=partial(chunks, each)) for name, each in tensors.items()}
