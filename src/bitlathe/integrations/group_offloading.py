"""diffusers' offloading by groups to disk, which saves and assigns each tensor's `.data`."""

from dataclasses import dataclass

from torch import Tensor

from bitlathe.compat.diffusers import substitute_in_disk_groups
from bitlathe.nn._weight import QuantizedWeight


@dataclass(eq=False)
class _PackedBytes:
    """Stands in for a quantized weight, whose own `.data` has no memory that could be written."""

    weight: QuantizedWeight

    @property
    def data(self) -> Tensor:
        return self.weight._packed

    @data.setter
    def data(self, buffer: Tensor) -> None:
        self.weight.data = self.weight._around(buffer)


substitute_in_disk_groups(
    lambda tensor: _PackedBytes(tensor) if isinstance(tensor, QuantizedWeight) else tensor
)
