"""Quantize published models to int8 and check that they shrink and reload exactly.

`bitlathe bench accuracy` measures their answers.

    python scripts/check_real_models.py [NAME ...]

Needs the network, transformers and sentence-transformers. Exits with 1 if a model fails.
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers

import bitlathe as bl

LARGEST_SIZE = 0.3
TEXTS = [
    "The lighthouse keeper wrote down the weather every morning for forty years.",
    "Translate to German: the train leaves at seven.",
    "A matrix with more rows than columns cannot have an inverse on both sides.",
]


def pretrained(loader, name):
    return getattr(transformers, loader).from_pretrained(name, dtype=torch.float32)


def language_model(name):
    tokens = transformers.AutoTokenizer.from_pretrained(name)(" ".join(TEXTS), return_tensors="pt")
    return pretrained("AutoModelForCausalLM", name), lambda model: model(**tokens).logits


def text_to_text(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(TEXTS[1], text_target="Der Zug fährt um sieben ab.", return_tensors="pt")
    return pretrained("AutoModelForSeq2SeqLM", name), lambda model: model(**tokens).logits


def speech(name):
    processor = transformers.AutoProcessor.from_pretrained(name)
    seconds = torch.arange(48_000) / 16_000
    sweep = 0.3 * torch.sin(2 * torch.pi * (200 + 150 * seconds) * seconds)
    inputs = processor(sweep.numpy(), sampling_rate=16_000, return_tensors="pt")
    inputs["decoder_input_ids"] = processor.tokenizer(TEXTS[0], return_tensors="pt").input_ids
    model = pretrained("AutoModelForSpeechSeq2Seq", name)
    return model, lambda model: model(**inputs).logits


def vision(name):
    blobs = torch.randn(2, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    images = torch.nn.functional.interpolate(blobs, size=224, mode="bicubic").tanh()
    model = pretrained("AutoModelForImageClassification", name)
    return model, lambda model: model(images).logits


def sentences(name):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device="cpu")
    return model, lambda model: model.encode(TEXTS, convert_to_tensor=True)


MODELS = {
    "openai-community/gpt2": language_model,
    "google/flan-t5-small": text_to_text,
    "openai/whisper-tiny": speech,
    "google/vit-base-patch16-224": vision,
    "sentence-transformers/all-MiniLM-L6-v2": sentences,
}


def reloaded(model, folder):
    if isinstance(model, transformers.PreTrainedModel):
        bl.save(model, folder)
        return bl.load(folder)
    model.save(folder)
    return type(model)(folder, device="cpu")


@torch.no_grad()
def check(name):
    model, answer = MODELS[name](name)
    float_bytes = bl.report(model).nbytes
    actual = answer(bl.quantize(model))
    with tempfile.TemporaryDirectory() as folder:
        exact = torch.equal(answer(reloaded(model, folder)), actual)
        size = sum(file.stat().st_size for file in Path(folder).rglob("*.safetensors"))
    print(f"{name}: {size / float_bytes:.3f} of {float_bytes / 1e6:.0f} MB, exact reload: {exact}")
    return exact and size <= LARGEST_SIZE * float_bytes


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    passed = [check(name) for name in sys.argv[1:] or MODELS]
    sys.exit(0 if all(passed) else 1)
