"""Using a kernel that may fail on this device, with the rest of its table behind it.

Some kernels are compiled anew for each *variant* of their work, such as a layer's shape with a
range of row counts, so only a call can show whether one builds, fits and is right. Each variant is
therefore checked against the reference before its first use. One that fails is handed, for good,
to the next candidate, which may be on probation itself.
"""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, TypeVar

import torch

from bitlathe.dispatch.explanation import Choice, amend

Kernel = TypeVar("Kernel")

FAILED = "it failed its self-check"


class Declined(Exception):
    """The kernel is not meant for this device, which calls for no warning."""


class Disagreed(Exception):
    """The kernel's result is not the reference's."""


@dataclass
class Probation(Generic[Kernel]):
    choice: Choice
    build: Callable[[], Kernel]
    build_reference: Callable[[], Kernel]
    choose_next: Callable[[str], tuple[Choice, Kernel]]  # given why this one failed
    _passed: set[Hashable] = field(default_factory=set)
    _failed: dict[Hashable, str] = field(default_factory=dict)
    _successors: dict[str, tuple[Choice, Kernel]] = field(default_factory=dict)

    @cached_property
    def kernel(self) -> Kernel:
        return self.build()

    def run(
        self,
        variant: Hashable,
        apply: Callable[[Kernel], None],
        check: Callable[[Kernel, Kernel], bool],
    ) -> None:
        """`apply` does the work with a kernel.

        `check` takes this kernel and the reference. It raises if the first is unfit, and returns
        False if it cannot tell now.
        """
        if variant not in self._failed:
            try:
                if variant not in self._passed and check(self.kernel, self.build_reference()):
                    self._passed.add(variant)
                return apply(self.kernel)
            except torch.OutOfMemoryError:  # no fault of the kernel's, and the next needs more
                raise
            except Exception as error:  # a compiler and a driver can raise anything
                self._fail(variant, error)
        reason = self._failed[variant]
        if reason not in self._successors:
            self._successors[reason] = self.choose_next(reason)
        choice, successor = self._successors[reason]
        amend(self.choice, choice)
        return apply(successor)

    def _fail(self, variant: Hashable, error: Exception) -> None:
        last_line = "".join(str(error).strip().splitlines()[-1:])  # after any quoted source
        if isinstance(error, Declined):
            self._failed[variant] = last_line
            return
        cause = (
            last_line if isinstance(error, Disagreed) else f"{type(error).__name__}: {last_line}"
        )
        reason = self._failed[variant] = f"{FAILED} ({cause})"
        message = f"bitlathe takes a slower kernel than {self.choice.kernel}: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
