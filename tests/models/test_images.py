"""Images from machine-vision cameras, and damaged ones."""

import io
import random

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from pano_models.io import images

RGB = np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8)


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize("colour", [False, True], ids=["grey", "colour"])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_a_sensors_bits_fill_the_range(bits, colour, suffix, tmp_path):
    expected = RGB if colour else RGB[..., [0] * 3]
    noise = np.random.default_rng(1).integers(2 ** (bits - 8), size=RGB.shape, dtype=np.uint16)
    for deep in (expected.astype(np.uint16) << (bits - 8) | each for each in (0, noise)):
        cv2.imwrite(
            str(path := tmp_path / f"a{suffix}"), deep[..., ::-1] if colour else deep[..., 0]
        )
        assert np.array_equal(images.read_rgb(path), expected)


@pytest.mark.parametrize("factor", [256, 257])
def test_a_dark_image_that_was_widened_stays_dark(factor, tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), (RGB[..., ::-1] // 32).astype(np.uint16) * factor)
    assert np.array_equal(images.read_rgb(tmp_path / "a.png"), RGB // 32)


def saved(format, orientation):
    exif, content = Image.Exif(), io.BytesIO()
    exif.update({0x0112: orientation, 0x010F: "a maker", 0x011A: 72.0, 0x0131: "a program"})
    Image.fromarray(RGB).save(content, format, exif=exif)
    return content.getvalue()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations_are_pillows(format, orientation, tmp_path):
    (path := tmp_path / "a").write_bytes(saved(format, orientation))
    assert np.array_equal(images.read_rgb(path), ImageOps.exif_transpose(Image.open(path)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "WEBP", "AVIF"])
def test_damage_is_read_past_or_named(format, tmp_path):
    whole, rng, outcomes = saved(format, 6), random.Random(0), set()
    exif = whole.find(b"MM\0*")
    for trial in range(400):
        damaged = bytearray(whole)
        for _ in range(3):
            place = exif + rng.randrange(60) if trial % 2 else rng.randrange(len(whole))
            damaged[min(place, len(whole) - 1)] = rng.choice([0, 1, 2, 5, 255, rng.randrange(256)])
        (tmp_path / "a").write_bytes(damaged)
        try:
            outcomes.add(images.read_rgb(tmp_path / "a").mode)
        except (OSError, ValueError):
            outcomes.add("named")
    assert outcomes == {"RGB", "named"}


def test_a_damaged_avif_does_not_end_its_folder(segment, tmp_path):
    whole = saved("AVIF", 1)
    (tmp_path / "a.avif").write_bytes(whole.replace(b"av1C", b"av2C"))
    (tmp_path / "b.avif").write_bytes(whole)
    assert "1 of 2 images failed" in segment(tmp_path)[1]
    assert (tmp_path / "out/labels/b.png").exists()
