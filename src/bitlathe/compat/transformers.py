"""transformers' private names, each with a public way round. Importing this does not import it."""

from functools import cache
from typing import Any

from bitlathe.compat import find, warn_of_missing
from bitlathe.compat.torch import has_dispatch_mode

# Where models look their attention, mask and expert functions up by name.
_INTERFACES = (
    "transformers.modeling_utils:ALL_ATTENTION_FUNCTIONS",
    "transformers.masking_utils:ALL_MASK_ATTENTION_FUNCTIONS",
    "transformers.integrations.moe:ALL_EXPERTS_FUNCTIONS",
)
_TABLES = ("_global_mapping", "_local_mapping")


def registries() -> list[dict[str, Any]] | None:
    """The dictionaries behind those interfaces, which can be watched for changes.

    None if one is out of reach. TorchDynamo then traces the model, and guards what it looks up.
    """
    paths = (f"{interface}.{table}" for interface in _INTERFACES for table in _TABLES)
    found = {path: find(path) for path in paths}
    for path, table in found.items():
        if table is None:
            warn_of_missing(path, "compiling takes longer")
            return None
    return list(found.values())


@cache
def keep_fake_tensors_out_of_caches() -> None:
    """Some models remember tensors, such as position tables, unless they are being compiled.

    torch says that to every thread or to none. A thread that traces has a dispatch mode of its own,
    so the remembering is taught to look at that too.
    """
    owner = find("transformers.pytorch_utils")
    if is_compiling := getattr(owner, "is_torchdynamo_compiling", None):
        owner.is_torchdynamo_compiling = lambda: is_compiling() or has_dispatch_mode()
