"""Finding a model's stacks of repeated blocks, and recording their calls to make them again.

A *stack* is a list of modules of which each takes what the one before it returned, as the layers of
a transformer do. Its blocks can then be run one at a time, on all batches, without the rest of the
model. Only the first block's inputs are kept, and whatever else the blocks are given: masks,
positions or an encoder's states.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bitlathe.compat.torch import tree_leaves, tree_map_only
from bitlathe.models.batches import Batch, call

# Anything else, such as a cache of keys and values, might be changed by a call.
_CONSTANTS = bool | int | float | str | slice | torch.dtype | torch.device | None

Outputs = list[Any]  # the leaves of what a block returned


@dataclass(frozen=True)
class _Link:
    """Stands for one of the previous block's outputs."""

    index: int


@dataclass(frozen=True)
class Call:
    block: nn.Module
    arguments: tuple[Any, Any]  # positional and keyword

    def __call__(self, previous: Outputs) -> Outputs:
        linked = tree_map_only(_Link, lambda link: previous[link.index], self.arguments)
        args, kwargs = tree_map_only(Tensor, Tensor.clone, linked)  # it may write to them
        outputs: Outputs = tree_leaves(self.block(*args, **kwargs))
        return outputs


class _Seen(NamedTuple):
    tensor: Tensor  # held so that no other gets its id
    copy: Tensor  # shows whether it has been written to since
    stand_in: Tensor | _Link


@dataclass
class Stack:
    path: str
    blocks: nn.ModuleList | nn.Sequential
    calls: list[list[Call]] = field(default_factory=list)  # for each batch, one for each block
    is_broken: bool = False
    _seen: dict[int, _Seen] = field(default_factory=dict)  # in this batch, by id

    def steps(self) -> Iterator[tuple[str, Sequence[Call]]]:
        """Each block's path, with its call in each batch."""
        paths = (f"{self.path}.{name}".lstrip(".") for name in self.blocks._modules)
        return zip(paths, zip(*self.calls, strict=True), strict=True)

    def _enter(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        calls, leaves = self.calls[-1], tree_leaves((args, kwargs))
        is_next = len(calls) < len(self.blocks) and self.blocks[len(calls)] is block
        are_plain = all(_is_plain(leaf) or isinstance(leaf, _CONSTANTS) for leaf in leaves)
        self.is_broken |= not (is_next and are_plain)
        if not self.is_broken:
            arguments = tree_map_only(Tensor, self._stand_in, (args, kwargs))
            is_linked = any(isinstance(leaf, _Link) for leaf in tree_leaves(arguments))
            self.is_broken = bool(calls) and not is_linked
            calls.append(Call(block, arguments))

    def _stand_in(self, tensor: Tensor) -> Tensor | _Link:
        seen = self._seen.get(id(tensor))
        if seen is None or not tensor.equal(seen.copy):
            seen = self._seen[id(tensor)] = _Seen(tensor, copy := tensor.clone(), copy)
        return seen.stand_in

    def _leave(self, _: nn.Module, __: Any, outputs: Any) -> None:
        self._seen = {key: x for key, x in self._seen.items() if isinstance(x.stand_in, Tensor)}
        for index, leaf in enumerate(() if self.is_broken else tree_leaves(outputs)):
            if _is_plain(leaf):
                self._seen[id(leaf)] = _Seen(leaf, leaf.clone(), _Link(index))

    def _end_batch(self) -> None:
        self.is_broken |= len(self.calls[-1]) < len(self.blocks)
        self._seen.clear()
        if self.is_broken:
            self.calls.clear()


def _is_plain(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested


def likely_stacks(module: nn.Module, path: str = "") -> Iterator[Stack]:
    """The outermost lists in which several modules have weights, and those are of one class."""
    if isinstance(module, nn.ModuleList | nn.Sequential):
        kinds = [type(block) for block in module if any(p.dim() > 1 for p in block.parameters())]
        takes_hooks = not any(isinstance(block, torch.jit.ScriptModule) for block in module)
        if len(kinds) > 1 and len(set(kinds)) == 1 and takes_hooks:
            yield Stack(path, module)
            return
    for name, child in module.named_children():
        yield from likely_stacks(child, f"{path}.{name}".lstrip("."))


def recorded(model: nn.Module, stacks: list[Stack], batches: Sequence[Batch]) -> list[Stack]:
    """Run the model, and return those of the stacks that behave as such in every batch."""
    if not stacks:  # a scripted model has none, and no signature either
        return []
    defaults = {"use_cache": False} if "use_cache" in signature(model.forward).parameters else {}
    for batch in batches:
        if not stacks:
            break
        with ExitStack() as hooks:
            for stack in stacks:
                stack.calls.append([])
                for block in stack.blocks.children():
                    enter = block.register_forward_pre_hook
                    hooks.enter_context(enter(stack._enter, prepend=True, with_kwargs=True))
                    hooks.enter_context(block.register_forward_hook(stack._leave))
                hooks.callback(stack._end_batch)
            call(model, batch, **defaults)
        stacks = [stack for stack in stacks if not stack.is_broken]
    return stacks
