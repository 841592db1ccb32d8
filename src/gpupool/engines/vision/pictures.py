"""Opens a picture's file, told by its content, as a viewer would show it."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageStat, UnidentifiedImageError
from pillow_heif import register_heif_opener

from gpupool.protocol.events import TaskError
from gpupool.protocol.limits import Limits

register_heif_opener()

# Of Pillow's others, some run a program, and some decode as they open.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "HEIF", "AVIF", "TIFF", "BMP", "JPEG2000", "PPM", "PSD")
_MAX_AREA = 2048**2  # more would cost a model thousands of tokens, and show it little
_MIN_SIDE, _MAX_ASPECT = 32, 100  # a model cuts a picture into square patches
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LIGHT = 224  # a drawing brighter than this was made for a dark page


class PictureFile:
    """Making one reads only the header. `name` tells a client which picture is at fault."""

    def __init__(self, data: bytes, name: str, limits: Limits) -> None:
        self._data, self._name = data, name
        self._too_large = limits.excess("max_image_pixels", f"The number of pixels in {name}")
        Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(
            Image.MAX_IMAGE_PIXELS, limits.max_image_pixels
        )
        with self._opened() as image:
            width, height = image.size
        if width * height > limits.max_image_pixels:
            raise TaskError("invalid_request", self._too_large, "messages")
        self.size = _fit(width, height)  # but for a quarter turn

    def read(self) -> Image.Image:
        """Upright, opaque and in sRGB. Of an animation, the first frame."""
        with self._opened() as image:
            image.draft(None, self.size)
            image.load()
            flat = _flatten(_eight_bits(image))
            flat = flat.resize(_fit(*flat.size), Image.Resampling.LANCZOS, reducing_gap=3)
            turn = _turn(image)
            return flat if turn is None else flat.transpose(turn)

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        try:
            with Image.open(io.BytesIO(self._data), formats=_FORMATS) as image:
                yield image
        except Image.DecompressionBombError as error:
            raise TaskError("invalid_request", self._too_large, "messages") from error
        except MemoryError:
            raise
        except Exception as error:  # each format's reader has exceptions of its own
            cause = (
                "its format is unknown" if isinstance(error, UnidentifiedImageError) else f"{error!s:.200}"
            )
            advice = "Send a whole JPEG, PNG, WebP, GIF, HEIC, AVIF, TIFF or BMP file."
            message = f"Cannot read {self._name}: {' '.join(cause.split())}. {advice}"
            raise TaskError("invalid_request", message, "messages") from error


def _fit(width: int, height: int) -> tuple[int, int]:
    scale = min(
        math.sqrt(_MAX_AREA / (width * height)), math.sqrt(_MAX_AREA * _MAX_ASPECT) / max(width, height), 1
    )
    width, height = round(width * scale), round(height * scale)
    least = max(_MIN_SIDE, max(width, height) // _MAX_ASPECT)
    return max(width, least), max(height, least)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow narrows deep colour itself, but clips deep grey."""
    if not image.mode.startswith(("I", "F")):
        return image
    levels = np.nan_to_num(np.asarray(image, dtype=np.float32))
    peak = float(levels.max())
    white = 65535 if image.mode.startswith("I;16") else next((w for w in (1, 255, 65535) if peak <= w), peak)
    grey = Image.fromarray((levels * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(levels != clear))
    return grey


def _flatten(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if not image.has_transparency_data:
        return _srgb(image, profile)
    layer = image.convert("RGBA")
    colours, alpha = _srgb(layer.convert("RGB"), profile), layer.getchannel("A")
    drawn = ImageStat.Stat(colours.convert("L"), alpha)
    page = Image.new(
        "RGB", image.size, "black" if drawn.count[0] and drawn.extrema[0][0] > _LIGHT else "white"
    )
    page.paste(colours, mask=alpha)
    return page


def _srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile and image.mode in ("RGB", "CMYK"):
        with suppress(ImageCms.PyCMSError):  # viewers too pass over a profile that is broken
            target = ImageCms.createProfile("sRGB")
            if converted := ImageCms.profileToProfile(image, io.BytesIO(profile), target, outputMode="RGB"):
                return converted
    return image.convert("RGB")


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # noqa: BLE001 (editors leave EXIF in every state, and the pixels are whole)
        return None
