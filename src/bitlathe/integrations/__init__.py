"""Adapters for transformers, diffusers and their hub. Importing this imports neither library."""

from bitlathe.graph.compiled import LIBRARIES as TRACED_LIBRARIES
from bitlathe.integrations.decoding import TransformersDecoding
from bitlathe.integrations.lazy import LazyLibrary, import_after
from bitlathe.integrations.sdnq import checkpoint as sdnq
from bitlathe.models.libraries import LIBRARIES, TRANSLATORS

_LIBRARIES = (
    LazyLibrary("transformers", "modeling_utils.PreTrainedModel", "architectures", extra="hf"),
    LazyLibrary("diffusers", "models.modeling_utils.ModelMixin", "_class_name", extra="diffusers"),
)

LIBRARIES.extend(_LIBRARIES)
TRANSLATORS.append(sdnq.translate)
for _library in _LIBRARIES:
    import_after(f"{_library.name}.quantizers.auto", _library.adapter)

TRACED_LIBRARIES.append(TransformersDecoding())
import_after("torch._dynamo", "bitlathe.integrations.dynamo")
