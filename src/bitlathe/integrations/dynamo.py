"""Makes `torch.compile(backend="bitlathe")` known. It is imported as soon as TorchDynamo is."""

from typing import Any

from torch._dynamo.backends.registry import register_backend


def bitlathe(module: Any, inputs: Any) -> Any:
    from bitlathe.graph.backend import backend  # most users of Dynamo never ask for it

    return backend(module, inputs)


register_backend(bitlathe)
