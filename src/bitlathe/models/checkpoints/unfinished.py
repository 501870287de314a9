"""A checkpoint's folder while its shards are being written, perhaps over several runs.

A shard appears only when it is whole. The index and then the config come last, and without them
nothing takes the folder for a model.
"""

import json
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitlathe.models.checkpoints import folders
from bitlathe.models.checkpoints.staging import clear_stale, require_empty
from bitlathe.models.checkpoints.tensor_files import Entry, Pending, stored_in, write_tensors

_SPARE_BYTES = 8 << 20  # for headers and the index


@dataclass(frozen=True)
class Unfinished:
    folder: Path

    @property
    def _staging(self) -> Path:
        return self.folder / folders.JOB_STAGING

    @property
    def _record(self) -> Path:
        return self.folder / folders.JOB

    @property
    def other_files(self) -> Path:
        """Where everything but the shards waits."""
        return self._staging / "other_files"

    def exists(self) -> bool:
        return self._record.is_file()

    def begin(self, job: Mapping[str, Any]) -> None:
        """Start the job, or take it up again. Any other job's work is refused and left alone."""
        if self.exists():
            earlier = folders.read_json(self._record)
            for aspect, value in json.loads(json.dumps(job)).items():
                if earlier.get(aspect) != value:
                    raise FileExistsError(
                        f"{self.folder} holds an unfinished run with {aspect}; repeat that run "
                        "to resume it, or delete the folder"
                    )
            for path in self._staging.iterdir():
                if path != self._record:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
            return
        clear_stale(self.folder.resolve())
        require_empty(self.folder)
        self._staging.mkdir(parents=True, exist_ok=True)
        folders.write_json(self._staging / "draft.json", job).rename(self._record)

    def has(self, shard: str, tensors: Mapping[str, Entry]) -> bool:
        try:
            found = stored_in(self.folder / shard)
            for tensor in found.values():
                tensor.verify()
        except (OSError, ValueError):
            return False
        return _contents(found) == _contents(tensors)

    def require_room(self, nbytes: int) -> None:
        needed, free = nbytes + _SPARE_BYTES, shutil.disk_usage(self.folder).free
        if free < needed:
            raise OSError(
                f"not enough disk space for {self.folder}: it needs {needed / 1e6:,.0f} MB more, "
                f"and {free / 1e6:,.0f} MB are free"
            )

    def write(self, shard: str, tensors: Mapping[str, Pending]) -> None:
        draft = self._staging / uuid.uuid4().hex
        try:
            write_tensors(draft, tensors)
            draft.replace(self.folder / shard)
        finally:
            draft.unlink(missing_ok=True)

    def finish(self, weights: str, shards: Mapping[str, Mapping[str, Entry]]) -> None:
        for shard, tensors in shards.items():
            if not self.has(shard, tensors):
                raise OSError(f"{self.folder / shard} was changed or removed; run again to resume")
        if weights not in shards:
            index = {
                "metadata": {"total_size": sum(map(total_bytes, shards.values()))},
                "weight_map": {name: shard for shard, names in shards.items() for name in names},
            }
            folders.write_json(self.other_files / f"{weights}.index.json", index)
        for path in sorted(
            self.other_files.iterdir(), key=lambda path: path.name == folders.CONFIG
        ):
            if path.is_dir():  # an earlier run may have been killed just after moving it
                shutil.rmtree(self.folder / path.name, ignore_errors=True)
            path.replace(self.folder / path.name)
        shutil.rmtree(self._staging)

    def abandon(self, shards: list[str], *, keep_folder: bool) -> None:
        for shard in shards:
            (self.folder / shard).unlink(missing_ok=True)
        shutil.rmtree(self._staging, ignore_errors=True)
        if not keep_folder:
            with suppress(OSError):
                self.folder.rmdir()


def total_bytes(tensors: Mapping[str, Entry]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _contents(tensors: Mapping[str, Entry]) -> dict[str, Entry]:
    return {name: Entry(tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
