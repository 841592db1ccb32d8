"""Pictures as phones and editors save them open as a viewer shows them."""

import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from gpupool.engines.vision.pictures import PictureFile
from gpupool.protocol.events import TaskError
from gpupool.protocol.limits import Limits
from tests.engines.vision.drawings import save

CORNERS = [[(220, 30, 30), (30, 200, 30)], [(30, 30, 220), (128, 128, 128)]]
FLAG = Image.fromarray(np.array(CORNERS, np.uint8)).resize((128, 64), Image.Resampling.NEAREST)


def read(file, **limits):
    return PictureFile(file, "the picture", Limits(**limits)).read()


def assert_shows(file, expected):
    seen = read(file)
    assert (seen.mode, seen.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(seen, float) - np.asarray(expected.convert("RGB"))).mean() < 8


@pytest.mark.parametrize(
    ("mode", "form"),
    [
        *(("RGB", form) for form in ("JPEG", "WEBP", "HEIF", "AVIF", "TIFF", "BMP")),
        *(("P", "GIF"), ("P", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("LAB", "TIFF"), ("RGBA", "PNG")),
    ],
)
def test_any_format_and_colour_mode(mode, form):
    assert_shows(save(FLAG.quantize() if mode == "P" else FLAG.convert(mode), form), FLAG)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize("orientation", [2, 3, 5, 6, 7, 8])
def test_a_picture_is_turned_upright_once(form, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    (tagged := FLAG.copy()).info["exif"] = exif.tobytes()
    assert_shows(save(FLAG, form, exif=exif.tobytes()), ImageOps.exif_transpose(tagged))


def test_broken_metadata_hides_no_picture():
    assert_shows(save(FLAG, "PNG", exif=b"Exif\0\0nonsense", icc_profile=b"nonsense"), FLAG)


def test_a_colour_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"tmp_").replace(b"bXYZ", b"rXYZ").replace(b"tmp_", b"bXYZ")
    assert_shows(save(Image.merge("RGB", FLAG.split()[::-1]), icc_profile=swapped), FLAG)


@pytest.mark.parametrize(("white", "dtype", "form"), [(65535, np.uint16, "PNG"), (1, np.float32, "TIFF")])
def test_deep_grey_is_scaled_not_clipped(white, dtype, form):
    grey = FLAG.convert("L")
    assert_shows(save(Image.fromarray((np.asarray(grey) / 255 * white).astype(dtype)), form), grey)


@pytest.mark.parametrize(("ink", "page"), [("black", "white"), ("white", "black")])
@pytest.mark.parametrize(("mode", "form"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF")])
def test_a_drawing_on_nothing_stays_visible(ink, page, mode, form):
    drawing, expected = Image.new("RGBA", (64, 64), ink), Image.new("RGB", (64, 64), page)
    drawing.putalpha(0)
    for image in (drawing, expected):
        image.paste(ink, (0, 0, 32, 64))
    assert_shows(save(drawing.convert(mode), form), expected)


@pytest.mark.parametrize("form", ["GIF", "WEBP", "PNG", "MPO"])
def test_an_animation_shows_its_first_frame(form):
    assert_shows(save(FLAG, form, save_all=True, append_images=[ImageOps.invert(FLAG)]), FLAG)


@pytest.mark.parametrize(
    ("size", "shown"), [((1, 1), (32, 32)), ((8000, 2), (8000, 80)), ((4096, 4096), (2048, 2048))]
)
def test_an_extreme_size_becomes_one_that_a_model_takes(size, shown):
    assert read(save(Image.new("L", size, 99), "JPEG")).size == shown


@pytest.mark.parametrize("side", [10_001, 60_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_from_the_header(side):
    file = bytearray(save(FLAG))
    file[16:24] = struct.pack(">II", side, side)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    with pytest.raises(TaskError, match=r"limit of 100000000.*GPUPOOL_MAX_IMAGE_PIXELS"):
        PictureFile(bytes(file), "the picture", Limits())


@pytest.mark.parametrize("file", [b"", b"hello", save(FLAG, "JPEG")[:-60], save(FLAG, "EPS")], ids=len)
def test_what_is_no_whole_picture_is_refused(file):
    with pytest.raises(TaskError, match="Cannot read the picture") as raised:
        read(file)
    assert raised.value.failure.code == "invalid_request"


@pytest.mark.filterwarnings("ignore")
def test_damage_anywhere_gives_a_picture_or_a_refusal():
    chance, outcomes = random.Random(0), set()
    for form in ("JPEG", "PNG", "WEBP", "GIF", "HEIF", "AVIF", "TIFF", "BMP"):
        whole = save(FLAG, form)
        for _ in range(25):
            file = bytearray(whole)
            file[chance.randrange(min(len(file), 400))] = chance.randrange(256)
            try:
                outcomes.add(read(bytes(file), max_image_pixels=10**6).mode)
            except TaskError as error:
                outcomes.add(error.failure.code)
    assert outcomes == {"RGB", "invalid_request"}
