"""A Whisper that hears one second, and its processor."""

import torch
import transformers

from support.tiny_llama import byte_tokenizer


def whisper_model(d_model=32, max_source_positions=50, **options):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 2 * d_model}
    layers = {f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in sizes.items()}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 256)
    tokens |= {"vocab_size": 257, "decoder_start_token_id": 1, "begin_suppress_tokens": None}
    config = transformers.WhisperConfig(
        d_model=d_model, max_source_positions=max_source_positions, **layers, **tokens | options
    )
    torch.manual_seed(0)
    return transformers.WhisperForConditionalGeneration(config).eval()


def tiny_whisper():
    model = whisper_model()
    model.generation_config.max_new_tokens = 6
    features = transformers.WhisperFeatureExtractor(chunk_length=1)
    symbols = byte_tokenizer().convert_ids_to_tokens(list(range(256)))
    vocabulary = {symbol: number for number, symbol in enumerate([*symbols, "<|endoftext|>"])}
    tokenizer = transformers.WhisperTokenizer(vocabulary, [])
    tokenizer.add_tokens(["<|startofprev|>", "<|notimestamps|>"], special_tokens=True)
    return model, transformers.WhisperProcessor(features, tokenizer)
