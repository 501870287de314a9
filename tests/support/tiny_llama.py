"""A language model and tokenizer that are made on the spot."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}


def byte_tokenizer():
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<end>",
        chat_template="Q: {{ messages[0].content }} A:",
    )


def tiny_llama(**changes):
    torch.manual_seed(0)
    settings = {"vocab_size": 257, "max_position_embeddings": 64, "eos_token_id": 256}
    config = transformers.LlamaConfig(num_attention_heads=2, **(SIZES | settings | changes))
    return transformers.LlamaForCausalLM(config)
