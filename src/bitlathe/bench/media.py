"""Pictures and sound: reading their files, and presenting them as a model expects them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitlathe.bench.samples import Inputs, sample_inputs, sampling_rate, sound_inputs
from bitlathe.integrations.extras import require
from bitlathe.integrations.pretrained import Pretrained

PICTURE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
SOUND_SUFFIXES = frozenset({".aif", ".aiff", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".wav"})
MOST_SECONDS = 30
_MOST_WRITTEN_TOKENS = 96
_NOISE_STEPS = (500, 100, 900, 300, 700)  # of 1,000, taken in turn


@contextmanager
def _reading(path: Path, kind: str, *failures: type[Exception]) -> Iterator[None]:
    try:
        yield
    except failures as error:
        raise ValueError(f"cannot read {path} as {kind}: {error}") from error


def read_picture(path: Path) -> Any:
    """In RGB and upright, whatever its mode and the camera's orientation were."""
    images, operations = require("PIL.Image", "hf"), require("PIL.ImageOps", "hf")
    failures = OSError, SyntaxError, ValueError, images.DecompressionBombError
    with _reading(path, "a picture", *failures), images.open(path) as opened:
        picture = operations.exif_transpose(opened)
        if picture.mode.startswith("I;16"):  # `convert` would clip it to 255
            picture = images.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        return picture.convert("RGBA").convert("RGB")


def read_sound(path: Path, rate: int, skip_seconds: int = 0) -> Tensor:
    """`MOST_SECONDS` of it at most, in one channel with `rate` samples a second."""
    soundfile, soxr = require("soundfile", "hf"), require("soxr", "hf")
    with _reading(path, "sound", soundfile.SoundFileError), soundfile.SoundFile(path) as file:
        file.seek(skip_seconds * file.samplerate)
        channels = file.read(MOST_SECONDS * file.samplerate, "float32", always_2d=True)
        if len(channels) < file.samplerate / 10:
            raise ValueError(f"{path} holds less than a tenth of a second of sound")
        return torch.from_numpy(soxr.resample(channels.mean(1), file.samplerate, rate))


def picture_batch(subject: Pretrained, picture: Any, number: int = 0) -> Inputs:
    """`number` is the picture's place in its set."""
    inputs = sample_inputs(subject)
    processor = getattr(subject.preprocessor, "image_processor", subject.preprocessor)
    if "pixel_values" in inputs and processor is not None and processor is not subject.tokenizer:
        if inputs["pixel_values"].shape[1] == 1:
            picture = np.asarray(picture.convert("L"))[None]
        inputs |= processor(images=picture, return_tensors="pt")
    elif "pixel_values" in inputs:
        raise ValueError(f"the {_name(subject)} has no image processor to prepare pictures with")
    elif "sample" in inputs and inputs["sample"].shape[1] in (1, 3):
        inputs |= _diffusion_inputs(inputs, picture, _NOISE_STEPS[number % len(_NOISE_STEPS)])
    else:
        raise ValueError(f"a {_name(subject)} reads no pictures")
    return _with_own_words(subject, inputs)


def sound_batch(subject: Pretrained, path: Path, skip_seconds: int = 0) -> Inputs:
    main = getattr(subject.model, "main_input_name", None)
    if main not in ("input_features", "input_values"):
        raise ValueError(f"a {_name(subject)} reads no sound")
    if subject.preprocessor is None and main == "input_features":
        raise ValueError(f"the {_name(subject)} has no feature extractor to prepare sound with")
    wave = read_sound(path, sampling_rate(subject), skip_seconds)
    return _with_own_words(subject, sample_inputs(subject) | sound_inputs(subject, wave))


def _name(subject: Pretrained) -> str:
    return type(subject.model).__name__


def _diffusion_inputs(like: Inputs, picture: Any, step: int) -> Inputs:
    """The picture in [-1, 1]. A denoiser gets it noised as at `step` of DDPM's schedule."""
    _, channels, height, width = like["sample"].shape
    fitted = require("PIL.ImageOps", "hf").fit(picture, (width, height))
    pixels = np.atleast_3d(np.array(fitted.convert("RGB" if channels == 3 else "L")))
    clean = torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous() / 127.5 - 1
    if "timestep" not in like:
        return {"sample": clean}
    signal = (1 - torch.linspace(1e-4, 0.02, 1000)[: step + 1]).prod()
    noisy = signal.sqrt() * clean + (1 - signal).sqrt() * like["sample"]
    return {"sample": noisy, "timestep": torch.tensor([step])}


def _with_own_words(subject: Pretrained, inputs: Inputs) -> Inputs:
    """A decoder reads the transcript or caption that the float model itself writes."""
    model = subject.model
    inputs = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    if "decoder_input_ids" not in inputs or not model.can_generate():
        return inputs
    del inputs["decoder_input_ids"]
    most = min(_MOST_WRITTEN_TOKENS, getattr(model.config, "max_target_positions", 1 << 30) // 2)
    written = model.generate(
        **inputs, max_new_tokens=most, do_sample=False, num_beams=1, return_dict_in_generate=True
    )
    return inputs | {"decoder_input_ids": written["sequences"][:, :-1]}
