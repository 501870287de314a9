"""Sample batches as users give them, and running a model on one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from bitlathe.compat.torch import tree_leaves
from bitlathe.models.tokenizing import own_tokenizer

Batch = Tensor | Sequence[Any] | Mapping[str, Any]
Batches = Iterable[Batch | str] | Tensor | Mapping[str, Any]


def as_batches(given: Batches, model: nn.Module, purpose: str = "calibration") -> list[Batch]:
    """A tensor or a dict alone is one batch. Strings go through the model's own tokenizer."""
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise TypeError(f"{purpose} must be a list of batches, not {type(given).__name__}")
    tokenizer = cache(partial(own_tokenizer, model))  # finding it may read files
    batches: list[Batch] = []
    for entry in [given] if isinstance(given, Tensor | Mapping) else given:
        texts = [entry] if isinstance(entry, str) else entry
        if _is_text(texts) and (tokenize := tokenizer()):
            batches += (batch for text in texts if text.strip() for batch in tokenize(text))
        elif isinstance(entry, Tensor | tuple | list | Mapping):
            batches.append(entry)
        else:
            hint = f": this {type(model).__name__} has no tokenizer" * isinstance(entry, str)
            raise TypeError(
                f"a {purpose} batch is a tensor, a tuple of arguments or a dict of keywords, "
                f"not {type(entry).__name__}{hint}"
            )
    if not (batches := [batch for batch in batches if _holds_values(batch)]):
        raise ValueError(f"the {purpose} set is empty")
    return batches


def arguments_of(batch: Batch) -> tuple[list[Any], dict[str, Any]]:
    """Positional and keyword. A dict is copied, since sentence-transformers writes into it."""
    if isinstance(batch, Mapping):
        return [], dict(batch)
    if isinstance(batch, Tensor | nn.utils.rnn.PackedSequence):
        return [batch], {}
    return [dict(each) if type(each) is dict else each for each in batch], {}


def call(model: nn.Module, batch: Batch, **defaults: Any) -> Any:
    args, kwargs = arguments_of(batch)
    try:
        return model(*args, **(defaults | kwargs))
    except TypeError as error:
        error.add_note("A sample batch holds the model's own arguments, and no labels.")
        raise


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        yield


def _is_text(entry: object) -> bool:
    """A list of strings is what a DataLoader makes of a dataset of them."""
    return isinstance(entry, list) and all(isinstance(each, str) for each in entry)


def _holds_values(batch: Batch) -> bool:
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    return any(tensor.numel() for tensor in tensors) if tensors else bool(leaves)
