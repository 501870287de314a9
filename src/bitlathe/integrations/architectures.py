"""The class of transformers that a config names."""

from pathlib import Path
from typing import Any

from bitlathe.integrations.extras import require


def required_class(folder: Path, config: dict[str, Any], trust_remote_code: bool) -> Any:
    model_class = named_class(config, trust_remote_code)
    name = _architecture(config)
    if model_class is None and any(code.endswith(f".{name}") for code in _loaders(config).values()):
        raise ValueError(
            f"{folder} needs its own Python code for {name}; if you trust it, pass "
            "trust_remote_code=True (--trust-remote-code on the command line)"
        )
    if model_class is None:
        raise ValueError(
            f"transformers has no model class {name!r}; build it and pass it as `model=`"
        )
    return model_class


def named_class(config: dict[str, Any], trust_remote_code: bool) -> Any:
    """What loads the architecture that the config names, or None. The model's own code is first."""
    transformers, name = require("transformers", "hf"), _architecture(config)
    loaders = _loaders(config) if trust_remote_code else {}
    for loader, code in loaders.items():
        if code.endswith(f".{name}"):
            return getattr(transformers, loader)
    known = getattr(transformers, name, None)
    if isinstance(known, type) and issubclass(known, transformers.PreTrainedModel):
        return known
    return next((getattr(transformers, loader) for loader in loaders), None)


def _architecture(config: dict[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _loaders(config: dict[str, Any]) -> dict[str, str]:
    """The auto classes for which the model brings code of its own, and that code's name."""
    transformers, remote = require("transformers", "hf"), config.get("auto_map")
    return {
        loader: str(code)
        for loader, code in (remote.items() if isinstance(remote, dict) else ())
        if loader.startswith("AutoModel") and hasattr(transformers, loader)
    }
