"""Image files are read as a viewer shows them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from decentsgd import data
from decentsgd.data import images
from decentsgd.errors import InputError

GREY = np.add.outer(np.arange(12) * 12, np.arange(16) * 8).astype(np.uint8)
COLOUR = np.dstack([GREY, 255 - GREY, GREY // 2])
ALPHA = GREY[::-1]


@pytest.fixture
def shown(tmp_path):
    def save_and_read(image, suffix, **options):
        image = image if isinstance(image, Image.Image) else Image.fromarray(image)
        image.save(path := tmp_path / f"image{suffix}", **options)
        return np.asarray(images.read(str(path))).astype(int)

    return save_and_read


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".webp", ".jpg"])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(2, np.fliplr(COLOUR)), (6, np.rot90(COLOUR)), (8, np.rot90(COLOUR, -1))]
)
def test_exif_orientation(shown, suffix, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {".webp": {"lossless": True}, ".jpg": {"quality": 100, "subsampling": 0}}.get(suffix, {})
    np.testing.assert_allclose(shown(stored, suffix, exif=exif, **options), COLOUR, atol=4)


def test_damaged_metadata_does_not_hide_the_picture(shown):
    assert np.array_equal(shown(COLOUR, ".png", exif=b"Exif\0\0nonsense", icc_profile=b"nonsense"), COLOUR)


@pytest.mark.parametrize(
    ("stored", "suffix"),
    [
        *((GREY.astype(np.uint16) * 257, suffix) for suffix in (".png", ".tif", ".pgm", ".jp2")),
        ((GREY.astype(np.uint16) * 257).astype(">u2"), ".tif"),
        (GREY.astype(np.float32) / 255, ".tif"),
    ],
)
def test_deep_grey_is_scaled(shown, stored, suffix):
    assert np.array_equal(shown(stored, suffix), GREY)


def test_other_pixel_formats(shown):
    deep = GREY.astype(np.uint16) * 257
    assert np.array_equal(shown(deep, ".tif", tiffinfo={262: 0}), 255 - GREY)
    assert np.array_equal(shown(deep, ".png", transparency=0), np.where(GREY, GREY, 255))
    assert np.array_equal(shown(GREY.astype(np.int32), ".tif"), np.dstack([GREY] * 3))
    assert np.array_equal(shown(GREY > 99, ".png"), 255 * (GREY > 99))
    inks = Image.frombytes("CMYK", (16, 12), np.dstack([255 - COLOUR, 0 * GREY]).tobytes())
    np.testing.assert_allclose(shown(inks, ".jpg", quality=100), COLOUR, atol=3)
    np.testing.assert_allclose(
        shown(Image.new("RGB", (2, 2), "tan").convert("LAB"), ".tif")[0, 0], (210, 180, 140), atol=2
    )


def test_a_colour_profile_is_applied(shown):
    """Exchanging two primaries in sRGB's profile exchanges those channels."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....", 1).replace(b"bXYZ", b"rXYZ", 1).replace(b"....", b"bXYZ", 1)
    np.testing.assert_allclose(shown(COLOUR, ".png", icc_profile=swapped), COLOUR[..., ::-1], atol=1)


def test_transparency_is_laid_on_white(shown):
    expected = 255 - (255 - COLOUR) * (ALPHA[..., None] / 255)
    np.testing.assert_allclose(shown(np.dstack([COLOUR, ALPHA]), ".png"), expected, atol=1)
    np.testing.assert_allclose(shown(np.dstack([GREY, ALPHA]), ".png"), expected[..., 0], atol=1)
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([0, 0, 0, 200, 0, 0])
    for suffix in (".png", ".gif"):
        assert shown(palette, suffix, transparency=0).tolist() == [[[255, 255, 255], [200, 0, 0]]]


@pytest.mark.parametrize(
    ("stored", "suffix", "reason"),
    [
        (GREY.astype(np.float32), ".tif", r"float32 values run from 0.0 to 252.0, outside 0 \(black\) to 1 "),
        (np.full((2, 2), np.nan, np.float32), ".tif", "from nan to nan"),
        (GREY.astype(np.int32) * 1000, ".tif", "int32 values run from 0 to 252000"),
        (GREY.astype(np.uint16) // 4, ".png", "0 to 63 of 65535, are one flat grey"),
        (np.dstack([np.full_like(GREY, 255), ALPHA]), ".png", "white on a transparent ground"),
        (np.zeros((1, 5000), np.uint8), ".png", "one side is over 1000 times the other"),
    ],
)
def test_what_cannot_be_shown_is_refused_by_name(shown, stored, suffix, reason):
    with pytest.raises(InputError, match=f"image{suffix}: .*{reason}"):
        shown(stored, suffix)


def test_a_huge_image_is_refused_by_its_header(tmp_path):
    Image.new("L", (1, 1)).save(path := tmp_path / "huge.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 11_000, 11_000) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match=r"huge.png: .*exceeds the limit of 120,000,000 pixels"):
        images.read(str(path))


def test_a_folder_has_every_format_and_the_first_of_several_frames(tmp_path):
    first, second = Image.fromarray(COLOUR), Image.fromarray(255 - COLOUR)
    still = [".jfif", ".JPE", ".tga", ".pnm", ".bmp", *({".avif"} & Image.registered_extensions().keys())]
    for label in ("a", "b"):
        (tmp_path / label).mkdir()
        for suffix in still:
            first.save(tmp_path / label / f"still{suffix}", quality=100)
        for suffix in (".gif", ".apng", ".webp", ".tiff", ".mpo"):
            path = tmp_path / label / f"frames{suffix}"
            first.copy().save(path, save_all=True, append_images=[second.copy()])
    loaded = data.load("folder", tmp_path)
    pixels = np.concatenate([loaded.train.images, loaded.test.images]).transpose(0, 2, 3, 1)
    assert len(pixels) == 2 * (len(still) + 5)
    assert np.abs(pixels.astype(int) - COLOUR).mean(axis=(1, 2, 3)).max() < 8
