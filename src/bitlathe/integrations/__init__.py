"""Adapts bitlathe to other libraries: their models, their files and their hub.

Importing this imports none of them. Each library has an *adapter*, the module of the same name
here, which joins it once the user's program has imported it.
"""

from functools import partial

from bitlathe.compat.accelerate import HOOKS
from bitlathe.compat.diffusers import GROUP_OFFLOADING
from bitlathe.compat.peft import LORA_LOADERS
from bitlathe.graph.compiled import LIBRARIES as TRACED_LIBRARIES
from bitlathe.integrations.decoding import TransformersDecoding
from bitlathe.integrations.lazy import import_after
from bitlathe.integrations.libraries import DIFFUSERS, PEFT, SENTENCE_TRANSFORMERS, TRANSFORMERS
from bitlathe.models.libraries import LIBRARIES
from bitlathe.nn._weight import AT_FIRST_USE

LIBRARIES.extend((TRANSFORMERS, DIFFUSERS, PEFT, SENTENCE_TRANSFORMERS))
for _library in (TRANSFORMERS, DIFFUSERS):
    import_after(f"{_library.name}.quantizers.auto", _library.adapter_name)

# These wrap functions of their library, so they wait until there is a weight that needs them.
AT_FIRST_USE.append(partial(import_after, HOOKS, f"{__name__}.accelerate"))
AT_FIRST_USE.append(partial(import_after, GROUP_OFFLOADING, f"{__name__}.group_offloading"))
AT_FIRST_USE.append(partial(import_after, "peft", f"{__name__}.adapters.training"))
AT_FIRST_USE.append(partial(import_after, LORA_LOADERS, f"{__name__}.adapters.fusing"))

TRACED_LIBRARIES.append(TransformersDecoding())
import_after("torch._dynamo", "bitlathe.integrations.dynamo")
