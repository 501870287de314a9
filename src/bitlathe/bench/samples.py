"""Inputs to try a model on: real text, and made-up pictures and sound."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bitlathe.bench.answers import run
from bitlathe.bench.text import sample_text
from bitlathe.integrations.pretrained import Pretrained

PROMPT_TOKENS = 128
_DECODER_TOKENS = 32
_IMAGE_SIDE = 224
_SAMPLE_RATE = 16_000
_SOUND_SECONDS = 4

Inputs = dict[str, Tensor]


def sample_inputs(subject: Pretrained, text: str | None = None) -> Inputs:
    """Keyword arguments for one forward pass with a batch of one."""
    model = subject.model
    accepted = inspect.signature(model.forward).parameters
    main = getattr(model, "main_input_name", next(iter(accepted)))
    if main != "input_ids" and main not in _MAKERS:
        raise ValueError(f"there is no sample for the input {main!r} of {type(model).__name__}")
    inputs = {}
    if main == "input_ids":
        inputs[main] = token_ids(subject, text, subject.at_most_context(PROMPT_TOKENS))
    if main in _MAKERS:
        inputs |= _MAKERS[main](subject)
    elif "pixel_values" in accepted and not subject.writes_text:  # two towers, as in CLIP
        inputs |= _picture(subject)
    if "decoder_input_ids" in accepted and model.config.is_encoder_decoder:
        length = min(_DECODER_TOKENS, getattr(model.config, "max_target_positions", 1 << 30))
        inputs["decoder_input_ids"] = token_ids(subject, text, subject.at_most_context(length))
    return inputs


def token_ids(subject: Pretrained, text: str | None, most: int) -> Tensor:
    """`[1, at most most]` tokens of `text` or the sample; random ones if there is no tokenizer."""
    if subject.tokenizer is not None:
        encoded = subject.tokenizer(text or sample_text(), truncation=True, max_length=most)
        return torch.tensor([encoded["input_ids"]], dtype=torch.long)
    if text is not None:
        raise ValueError("the model has no tokenizer to read the text with")
    vocabulary = subject.model.config.get_text_config().vocab_size
    return torch.randint(vocabulary, (1, most), generator=_seeded())


def forward(model: Any, inputs: Inputs) -> Tensor:
    """The model's main output: its logits, or else its first float tensor."""
    return run(model, inputs)[1]


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _sides(size: Any, default: int) -> tuple[int, int]:
    size = size or default
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


def pictures(subject: Pretrained) -> Iterator[Tensor]:
    """Noise at several scales, which like a photograph has most of its power in the coarsest."""
    config = subject.model.config
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    channels, generator = getattr(config, "num_channels", 3), _seeded()
    size = _sides(getattr(config, "image_size", None), _IMAGE_SIDE)
    while True:
        picture = torch.zeros(1, channels, *size)
        for side in (4, 16, 64):
            noise = torch.randn(1, channels, side, side, generator=generator) * 2 / side**0.5
            picture += torch.nn.functional.interpolate(noise, size, mode="bicubic")
        yield picture


def _picture(subject: Pretrained) -> Inputs:
    return {"pixel_values": next(pictures(subject))}


def _extractor(subject: Pretrained) -> Any:
    return getattr(subject.preprocessor, "feature_extractor", subject.preprocessor)


def sampling_rate(subject: Pretrained) -> int:
    return getattr(_extractor(subject), "sampling_rate", _SAMPLE_RATE)


def _sound(subject: Pretrained) -> Inputs:
    """A hummed note that wavers."""
    rate = sampling_rate(subject)
    time = torch.arange(_SOUND_SECONDS * rate) / rate
    phase = 2 * torch.pi * 140 * time + 20 * torch.sin(5 * time)
    harmonics = torch.arange(1, 9)[:, None]
    wave = 0.1 * (torch.sin(harmonics * phase) / harmonics).sum(0) * torch.sin(9 * time)
    return sound_inputs(subject, wave + 0.005 * torch.randn(len(time), generator=_seeded()))


def sound_inputs(subject: Pretrained, wave: Tensor) -> Inputs:
    """As the model's own feature extractor presents it. Without one, features are noise."""
    if hasattr(extractor := _extractor(subject), "sampling_rate"):
        rate = extractor.sampling_rate
        return dict(extractor(wave.numpy(), sampling_rate=rate, return_tensors="pt"))
    config = subject.model.config
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
        return {"input_features": torch.randn(shape, generator=_seeded())}
    return {"input_values": wave[None]}


def _noisy_image(subject: Pretrained) -> Inputs:
    """What a diffusers UNet or autoencoder takes."""
    config, generator = subject.model.config, _seeded()
    size = _sides(config.get("sample_size"), 32)
    inputs = {"sample": torch.randn(1, config["in_channels"], *size, generator=generator)}
    if "timestep" in inspect.signature(subject.model.forward).parameters:
        inputs["timestep"] = torch.tensor([500])
    if width := config.get("cross_attention_dim"):
        inputs["encoder_hidden_states"] = torch.randn(1, 77, width, generator=generator)
    return inputs


_MAKERS: dict[str, Callable[[Pretrained], Inputs]] = {
    "pixel_values": _picture,
    "input_features": _sound,
    "input_values": _sound,
    "sample": _noisy_image,
}
