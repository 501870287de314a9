"""Reading other quantizers' checkpoints as if they were ours, without rounding a weight again.

A *translator* takes the checkpoint's path, any model to load into and the options. It returns the
model, and under that model's keys the tensors that a bitlathe checkpoint of it would hold.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

from torch import nn

from bitlathe.integrations.libraries import LoadOptions
from bitlathe.integrations.sdnq import checkpoint as sdnq
from bitlathe.models.checkpoints import folders
from bitlathe.models.checkpoints.tensor_files import Readable

Translator = Callable[
    [Path, nn.Module | None, LoadOptions], tuple[nn.Module, Mapping[str, Readable]]
]

# By the `quant_method` of the checkpoint's config.
TRANSLATORS: dict[str, Translator] = {
    "sdnq": sdnq.translate,
    "sdnq_training": sdnq.refuse_training,
}


def translator_for(path: Path) -> Translator | None:
    return TRANSLATORS.get(folders.quantized_by(folders.config_with_settings(path)) or "")
