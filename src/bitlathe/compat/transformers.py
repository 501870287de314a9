"""transformers' private names, each with a public way round. Importing this does not import it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from bitlathe.compat import find, private, warn_of_missing
from bitlathe.compat.torch import has_dispatch_mode

# Where models look their attention, mask and expert functions up by name.
_INTERFACES = (
    "transformers.modeling_utils:ALL_ATTENTION_FUNCTIONS",
    "transformers.masking_utils:ALL_MASK_ATTENTION_FUNCTIONS",
    "transformers.integrations.moe:ALL_EXPERTS_FUNCTIONS",
)
_TABLES = ("_global_mapping", "_local_mapping")
# Where a config came from. Under another name, each spelling of a path would get its own plans.
CONFIG_NOTES = ("_name_or_path", "_commit_hash")

SLOWER = "generate() runs in transformers' own loop"
# There is a public way to set it, but that checks and logs, and there is none to read it.
_IMPLEMENTATION = "_attn_implementation"
# A model that has one of these for itself decodes in a way that our loop would pass over. A name
# that is gone is no model's.
_DECODING_STEPS = (
    *("_sample", "_beam_search", "_assisted_decoding", "_prefill", "_reorder_cache"),
    "_update_model_kwargs_for_generation",
)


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
    else:
        path = "transformers.pytorch_utils:is_torchdynamo_compiling"
        warn_of_missing(path, "a model that remembers position tables may not be traced safely")


def can_take_over_generation() -> bool:
    path = f"transformers:PreTrainedConfig.{_IMPLEMENTATION}"
    if missing := find(path) is None:
        warn_of_missing(path, SLOWER)
    return not missing


def attention_implementation(config: Any) -> str | None:
    return getattr(config, _IMPLEMENTATION, None)


@contextmanager
def attending_with(model: Any, implementation: str) -> Iterator[None]:
    """Only for a copy of a model: other threads would see the change."""
    configs = (getattr(module, "config", None) for module in model.modules())
    before = {id(x): (x, name) for x in configs if (name := attention_implementation(x))}.values()
    for config, _ in before:
        setattr(config, _IMPLEMENTATION, implementation)
    try:
        yield
    finally:
        for config, name in before:
            setattr(config, _IMPLEMENTATION, name)


def own_decoding_step(model: Any) -> str | None:
    """The name of one that the model does not simply inherit."""
    usual, kind = find("transformers:GenerationMixin"), type(model)
    # Whisper's `generate` cuts the sound into pieces, and passes each on to the usual one.
    if kind.generate is not usual.generate and model.config.model_type != "whisper":
        return "generate"
    own = (x for x in _DECODING_STEPS if getattr(kind, x, None) is not getattr(usual, x, None))
    return next(own, None)


def response_template(tokenizer: Any, config: Any) -> Any:
    """How to find tool calls in the model's answers; None if that is not known.

    transformers' server also has templates for some families whose tokenizers bring none.
    """
    look_up: Any = private(
        "transformers.cli.serving.utils:get_response_template",
        lambda tokenizer, _: getattr(tokenizer, "response_template", None),
    )
    return look_up(tokenizer, config)
