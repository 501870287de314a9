"""The files beside a model's weights, which `bitlathe quantize` carries over or else names."""

import json
import re
import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from bitlathe.integrations import hub
from bitlathe.integrations.source import Source
from bitlathe.models.checkpoints import folders
from bitlathe.models.wording import listed

# Without these, sentence-transformers would silently use mean pooling.
_SENTENCE_MODULES = "modules.json"
_SENTENCE_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")
_MODULE_FILES = (folders.CONFIG, folders.WEIGHTS, "pytorch_model.bin")

_OWN_WEIGHTS = re.compile(
    r"(diffusion_)?(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_ANY_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pth?|ckpt|h5|msgpack|ot|onnx(_data)?|gguf|tflite)(\.index\S*\.json)?"
)
_LARGEST = 256 << 20  # bytes


@dataclass(frozen=True)
class SideFiles:
    """An extra for `save`, to come after those that write such files in a newer form."""

    source: Source

    def save_pretrained(self, folder: str | Path) -> None:
        names = self._listing()
        if names is None:
            self._copy_the_usual(Path(folder))
            return
        modules = self._sentence_modules() if _SENTENCE_MODULES in names else set()
        left = set()
        for name in names:
            top, _, inner = name.partition("/")
            if (
                _OWN_WEIGHTS.fullmatch(name)
                or name in folders.SETTINGS_FILES
                or Path(folder, name).exists()
            ):
                continue
            if top in modules or not (inner or _ANY_WEIGHTS.fullmatch(name)):
                if not self._copy(name, Path(folder), any_size=top in modules):
                    left.add(name)
            else:
                left.add(f"{top}/" if inner else name)
        if left:
            warnings.warn(
                f"not copied from {self.source.name}: {listed(sorted(left))}", stacklevel=1
            )

    def _listing(self) -> list[str] | None:
        """Hidden files are the bookkeeping of git and of downloads."""
        if Path(self.source.name).is_file():  # a GGUF file's neighbours have nothing to do with it
            return []
        if self.source.is_folder:
            root = Path(self.source.name)
            tops = [path for path in root.iterdir() if not path.name.startswith(".")]
            paths = (path for top in tops for path in (top, *top.rglob("*")) if path.is_file())
            names = [path.relative_to(root).as_posix() for path in paths]
        elif (found := hub.files_of(self.source.name)) is not None:
            names = found
        else:
            return None
        return [name for name in names if not re.search(r"(^|/)[./]", name)]

    def _copy_the_usual(self, folder: Path) -> None:
        """With no listing, ask for the files that change a model's answers by their absence."""
        warning = f"the files of {self.source.name} could not be listed, so some may be left out"
        try:
            modules = self._sentence_modules()
            names = [f"{module}/{file}" for module in modules for file in _MODULE_FILES]
            for name in (_SENTENCE_MODULES, *_SENTENCE_SETTINGS, *names) if modules else ():
                self._copy(name, folder, any_size=True)
        except OSError as error:
            if not hub.is_offline():
                raise
            warning = f"{warning}; {error}"
        warnings.warn(warning, stacklevel=1)

    def _sentence_modules(self) -> set[str]:
        """The folders of a sentence-transformers model's pooling and projections."""
        listing = self.source.file(_SENTENCE_MODULES)
        try:
            modules = json.loads(listing.read_bytes()) if listing else []
            return {PurePosixPath(module["path"]).name for module in modules} - {"", ".."}
        except (LookupError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"{listing} is damaged: {error!r}") from error

    def _copy(self, name: str, folder: Path, *, any_size: bool) -> bool:
        found = self.source.file(name)
        if found is None or not (any_size or found.stat().st_size <= _LARGEST):
            return False
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(found, folder / name)
        return True
