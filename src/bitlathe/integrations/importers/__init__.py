"""Reading other quantizers' checkpoints as if they were ours, without rounding a weight again.

A *translator* takes the checkpoint's path, any model to load into and the options. It returns the
model, and under that model's keys the tensors that a bitlathe checkpoint of it would hold.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

from torch import nn

from bitlathe.integrations.importers import awq, bitsandbytes, compressed_tensors, fp8, gguf, gptq
from bitlathe.integrations.libraries import LoadOptions
from bitlathe.integrations.sdnq import checkpoint as sdnq
from bitlathe.models.checkpoints import folders
from bitlathe.models.checkpoints.tensor_files import Readable

Translator = Callable[
    [Path, nn.Module | None, LoadOptions], tuple[nn.Module, Mapping[str, Readable]]
]

# By the `quant_method` of the checkpoint's config.
TRANSLATORS: dict[str, Translator] = {
    "awq": awq.IMPORTER.translate,
    "bitsandbytes": bitsandbytes.IMPORTER.translate,
    "compressed-tensors": compressed_tensors.IMPORTER.translate,
    "fp8": fp8.IMPORTER.translate,
    "gguf": gguf.translate,
    "gptq": gptq.IMPORTER.translate,
    "sdnq": sdnq.translate,
    "sdnq_training": sdnq.refuse_training,
}


def translator_for(path: Path) -> Translator | None:
    """None for a checkpoint of our own, or for what is no checkpoint at all."""
    is_gguf = gguf.is_gguf(path)
    method = "gguf" if is_gguf else folders.quantized_by(folders.config_with_settings(path))
    if method not in (None, folders.METHOD, *TRANSLATORS):
        raise ValueError(
            f"{path} is not a bitlathe checkpoint: it was quantized by {method}, and besides its "
            f"own bitlathe reads those of {', '.join(list(TRANSLATORS)[:-1])}"
        )
    return TRANSLATORS.get(method or "")
