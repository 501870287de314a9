"""Real photographs and real speech, from the example files of two packages."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bitlathe.bench import media
from bitlathe.bench.samples import Inputs
from bitlathe.integrations.extras import MissingExtra, install_command
from bitlathe.integrations.pretrained import Pretrained

PHOTOGRAPHS = (
    *("astronaut.png", "camera.png", "chelsea.png", "coffee.png", "coins.png", "rocket.jpg"),
    *("motorcycle_left.png", "brick.png", "clock_motion.png", "grass.png", "gravel.png"),
    *("hubble_deep_field.jpg", "moon.png", "retina.jpg"),
)
# The opening of "A Tale of Two Cities" in two parts, and a line of Beckett: where each starts.
SPEECH = (("two_cities.wav", 0), ("two_cities.wav", media.MOST_SECONDS), ("beckett.wav", 0))


def photographs(subject: Pretrained, count: int, *, one_step: bool = False) -> list[Inputs]:
    """The first `count` of 56 views of scikit-image's photographs. The whole ones come first.

    With `one_step`, a denoiser gets them all at the step of its made-up sample.
    """
    folder = _folder_of("skimage", "scikit-image") / "data"
    views = zip(*(_views(media.read_picture(folder / name)) for name in PHOTOGRAPHS), strict=True)
    chosen = [picture for each in views for picture in each][:count]
    return [media.picture_batch(subject, x, 0 if one_step else n) for n, x in enumerate(chosen)]


def speech(subject: Pretrained) -> list[Inputs]:
    """54 seconds, from the examples of moonshine-voice."""
    folder = _folder_of("moonshine_voice", "moonshine-voice") / "assets"
    return [media.sound_batch(subject, folder / name, start) for name, start in SPEECH]


def _views(picture: Any) -> Iterator[Any]:
    """The whole, then two thirds of each side: from the top left, the middle, the bottom right."""
    yield picture
    width, height = picture.size
    for sixths in range(3):
        left, top = width * sixths // 6, height * sixths // 6
        yield picture.crop((left, top, left + width * 2 // 3, top + height * 2 // 3))


def _folder_of(module: str, package: str) -> Path:
    """Only its files are wanted, so it is not imported."""
    spec = find_spec(module)
    if spec is None or spec.origin is None:
        command = install_command("bench")
        raise MissingExtra(f"{package} is not installed; add the 'bench' extra: {command}")
    return Path(spec.origin).parent
