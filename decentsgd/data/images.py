"""Decode an image file into the 8-bit picture that a viewer shows."""

import contextlib
import io
import os
import warnings
from collections.abc import Iterator
from functools import cache, lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from decentsgd.errors import InputError

# Pillow registers these, but can only write them, only identify them, or must start another program.
_UNREADABLE = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "PALM", "PDF", "WMF"}
# Resizing the short side of a thinner image would take gigabytes, as would decoding a larger one.
_LARGEST_ASPECT, _MOST_PIXELS = 1000, 120_000_000


@cache
def formats() -> dict[str, str]:
    """The format of each ending, in lower case, that the installed Pillow can read."""
    Image.preinit()  # The common formats register first, and so are tried first.
    return {suffix: name for suffix, name in Image.registered_extensions().items() if name not in _UNREADABLE}


@contextlib.contextmanager
def opened(path: str) -> Iterator[Image.Image]:
    """An image of which only the header is read. Whatever fails while it is open names the file."""
    try:
        if not os.path.isfile(path):
            raise ValueError("it is gone, a broken link or not a regular file")
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=[name for name in formats().values() if name in Image.OPEN]) as image,
        ):
            if image.width * image.height > _MOST_PIXELS:
                raise ValueError(f"at {image.size}, it exceeds the limit of {_MOST_PIXELS:,} pixels")
            if max(image.size) > _LARGEST_ASPECT * min(image.size):
                raise ValueError(f"at {image.size}, one side is over {_LARGEST_ASPECT} times the other")
            yield image
    except Exception as error:  # Decoders raise nearly anything for a damaged file.
        raise InputError(
            f"cannot read the image {path}: {str(error).rstrip('.') or type(error).__name__}; replace it, "
            "if need be by another image of its class (a run resumes only if no class has lost an image)"
        ) from None


def read(path: str, channels: int | None = None) -> Image.Image:
    """The first frame, upright and on white, in mode L or RGB. Without `channels`, grey stays grey."""
    with opened(path) as image:
        image.load()
        with contextlib.suppress(Exception):  # Viewers, too, show a picture whose EXIF block is damaged.
            ImageOps.exif_transpose(image, in_place=True)
        profile = image.info.get("icc_profile")
        shown = _in_eight_bits(image)
        grey = shown.mode in ("1", "L", "LA")
        if shown.has_transparency_data:
            shown = _on_white(shown)
        if not grey and shown.mode != "CMYK":
            shown = _as(shown, "RGB")
        if not grey and profile and (transform := _to_srgb(profile, shown.mode)):
            shown = transform.apply(shown)
        return _as(shown, "L" if channels == 1 or (channels is None and grey) else "RGB")


def _as(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey at 255, where a viewer scales it."""
    if not image.mode.startswith(("I", "F")):
        return image
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16") or (image.format in ("PNG", "PPM") and image.mode == "I"):
        white = 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    else:
        white = 1 if image.mode == "F" else 255
    values = np.asarray(image)
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= white:
        raise ValueError(
            f"its {values.dtype} values run from {low} to {high}, outside 0 (black) to {white} (white), "
            "so it must be scaled to 8 bits"
        )
    if image.mode == "I" and white == 255:
        return image
    if low < high and round(255 * float(low) / white) == round(255 * float(high) / white):
        raise ValueError(f"its values, {low} to {high} of {white}, are one flat grey unless they are scaled")
    grey = np.rint(values * (255 / white)).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # TIFF's "white is zero"
        grey = 255 - grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    image = _as(image, "RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    if page.getextrema() == ((255, 255),) * 3 and len(set(image.getchannel("A").getextrema())) > 1:
        raise ValueError("it is drawn in white on a transparent ground, and needs a dark one to be seen")
    return page


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if there is nothing to do. A profile that does not fit is passed over, as viewers do."""
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(source).startswith("sRGB IEC61966"):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
