"""Makes `torch.compile(backend="bitlathe")` known. It is imported as soon as TorchDynamo is."""

from typing import Any

from bitlathe.compat import find


def bitlathe(module: Any, inputs: Any) -> Any:
    from bitlathe.graph.compiled import can_trace  # most users of Dynamo never ask for these

    if not can_trace():
        return module.forward
    from bitlathe.graph.backend import backend

    return backend(module, inputs)


# Without it, `torch.compile` says that it knows no such back end, and `bitlathe.compile` works.
if register := find("torch._dynamo.backends.registry:register_backend"):
    register(bitlathe)
