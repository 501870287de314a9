"""The checksums that a safetensors file keeps in its metadata, one for each tensor's name.

A quantized weight also ends with a checksum of its own, which follows it into any state dict.
"""

import json
from collections.abc import Mapping

KEY = "bitlathe.checksums"


def as_metadata(checksums: Mapping[str, int]) -> dict[str, str]:
    """Its length depends only on the names, so a writer can leave room and fill it in later."""
    listing = {name: f"{checksums[name]:08x}" for name in sorted(checksums)}
    return {KEY: json.dumps(listing, separators=(",", ":"))}


def from_metadata(metadata: Mapping[str, str]) -> dict[str, int]:
    """There are none in format version 1, or in a file that another program has written anew."""
    try:
        return {name: int(text, 16) for name, text in json.loads(metadata.get(KEY, "{}")).items()}
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"its checksums cannot be read ({error})") from error
