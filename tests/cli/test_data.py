"""Folders of pictures, sound and text for `--data` and `--calibration`."""

import json

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import bitlathe as bl
from bitlathe.bench import media, real_samples
from bitlathe.bench.data import read_data
from support.tiny_llama import SIZES
from support.tiny_whisper import whisper_model

RAMP = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)


@pytest.fixture(autouse=True)
def _compile_nothing():
    with bl.limit_isa("reference"):
        yield


@pytest.fixture(scope="module")
def vit(saved):
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=32, num_labels=20, **SIZES)
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    return saved(transformers.ViTForImageClassification(config), processor)


@pytest.fixture(scope="module")
def whisper(saved):
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    return saved(whisper_model(max_target_positions=8), extractor)


@pytest.fixture
def pictures(tmp_path):
    folder, random = tmp_path / "pictures", np.random.default_rng(0)
    for name in ("cats/a.JPG", "cats/b.png", "dogs/[red]c.webp"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(40, 50, 3), dtype=np.uint8)).save(folder / name)
    for name in ("labels.json", "cats/._a.JPG"):
        (folder / name).write_text("{}")
    return folder


def test_pictures_get_the_figures_of_the_library(cli, vit, pictures):
    found = json.loads(cli("compare", vit, "-s", "int4", "--data", pictures, "--json").stdout)
    assert found["sample"].startswith("3 pictures")
    processor = transformers.ViTImageProcessorPil.from_pretrained(vit)
    batch = processor([Image.open(file) for file in pictures.glob("*/[!.]*")], return_tensors="pt")
    model, twin = (transformers.ViTForImageClassification.from_pretrained(vit) for _ in range(2))
    expected = bl.compare(model, bl.quantize(twin, "int4"), batch)
    assert found["quantized"]["kl"] == pytest.approx(expected.kl, rel=0.05)


def test_pictures_calibrate_a_static_model(cli, vit, pictures, tmp_path):
    options = "--static", "--calibration", pictures, "--data", pictures, "--files", 2
    result = cli("quantize", vit, "-o", tmp_path / "out", *options)
    assert "calibrating on 2 pictures" in result.stderr
    assert "top-1" in result.stdout and "Measured on 2 pictures" in result.stdout
    assert bl.report(bl.load(tmp_path / "out"))[-1].scheme.static


def test_a_picture_is_read_as_it_looks(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6  # the camera was on its side
    Image.fromarray(np.rot90(RAMP)).save(tmp_path / "turned.png", exif=turned)
    Image.fromarray(RAMP.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(RAMP).convert("P").save(tmp_path / "palette.gif")
    Image.fromarray(RAMP).convert("CMYK").save(tmp_path / "print.tif")
    for file in tmp_path.iterdir():
        assert np.array_equal(media.read_picture(file), np.stack([RAMP] * 3, -1)), file


def tone(rate, seconds=1):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)


@pytest.mark.parametrize(("name", "subtype"), [("a.wav", "PCM_24"), ("a.flac", "PCM_16")])
def test_sound_is_mixed_down_resampled_and_cut(tmp_path, name, subtype):
    stereo = np.stack([1.5 * tone(22_050, 31), 0.5 * tone(22_050, 31)], 1)
    soundfile.write(tmp_path / name, stereo, 22_050, subtype)
    found = media.read_sound(tmp_path / name, 16_000).numpy()
    assert np.allclose(found[200:-200], tone(16_000, 30)[200:-200], atol=1e-3)


def test_sound_calibrates_and_compares(cli, whisper, tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(8000), 8000)
    result = cli("compare", whisper, "--data", tmp_path, "--calibration", tmp_path, "--json")
    found = json.loads(result.stdout)
    assert found["sample"].startswith("1 recording, in 1 batch: input_features 1x80x100")
    assert 0 <= found["quantized"]["kl"] < 0.01


def test_a_large_folder_is_sampled_evenly(tmp_path):
    for number in range(10):
        (tmp_path / f"{number}.txt").write_text(str(number))
    assert read_data(tmp_path, 100, most_files=5).documents == list("02468")


def test_refusals(refusal, vit, bert, pictures, tmp_path):
    assert "reads no pictures" in refusal("compare", bert, "--data", pictures)
    (tmp_path / "notes.txt").write_text("words")
    assert "reads no text" in refusal("compare", vit, "--data", tmp_path / "notes.txt")
    assert "No such file" in refusal("compare", vit, "--data", tmp_path / "absent")
    (tmp_path / "empty").mkdir()
    assert "holds no pictures" in refusal("compare", vit, "--data", tmp_path / "empty")
    (pictures / "cats/b.png").write_bytes((pictures / "cats/b.png").read_bytes()[:99])
    assert "b.png as a picture" in refusal("compare", vit, "--calibration", pictures)
    (pictures / "a.wav").touch()
    assert "both pictures and sound" in refusal("compare", vit, "--data", pictures)


def test_a_large_loss_ends_the_table_with_options_that_can_be_pasted(cli, bert):
    options = "compare", bert, "--tokens", 64, "--layer", "*.word_embeddings=int2"
    last = cli(*options).stdout.splitlines()[-1]
    assert "Most to blame: embeddings.word_embeddings." in last
    assert "--layer embeddings.word_embeddings=int8" in last


def test_the_accuracy_suite_on_one_model(cli, vit, pictures, monkeypatch):
    (pictures / "data").symlink_to("cats")
    monkeypatch.setattr(real_samples, "_folder_of", lambda *_: pictures)
    monkeypatch.setattr(real_samples, "PHOTOGRAPHS", ["b.png"])
    (result,) = json.loads(cli("bench", "accuracy", "--model", vit, "--json").stdout)["results"]
    assert "held out" in result["work"]
    exact, halved, ours = (entry["figures"]["kl"] for entry in result["entries"])
    assert exact == 0 < min(halved, ours)
