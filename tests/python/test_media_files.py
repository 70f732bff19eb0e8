"""Decoding and resizing, against Pillow and transformers for pictures, and against the signal itself for sounds."""

import io
import struct
import subprocess
import zlib

import numpy as np
import pytest
from media_files import chord, picture, saved, sound_file
from PIL import Image, ImageOps

PHOTO = picture(37, 23)
TRANSLUCENT = Image.merge("RGBA", (*PHOTO.split(), picture(37, 23, 1).getchannel(0)))


@pytest.fixture
def decode(programs, tmp_path):
    """An array, or the line of an error."""

    def run(kind, file, *more):
        (tmp_path / "file").write_bytes(file)
        command = [programs / "media_driver", kind, tmp_path / "file", *map(str, more)]
        done = subprocess.run(command, capture_output=True)
        assert done.returncode in (0, 1), done.stderr
        if done.returncode:
            return done.stderr.decode()
        if kind == "sound":
            return np.frombuffer(done.stdout, "f4")
        return np.frombuffer(done.stdout[8:], "u1").reshape(*struct.unpack("ii", done.stdout[:8]), 3)

    return run


def as_pillow_shows(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))


def png_of(width, height, depth, color_type, lines, interlace=0):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, interlace)
    data = zlib.compress(b"".join(b"\0" + line.tobytes() for line in lines))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")


ADAM7 = [(0, 8, 0, 8), (0, 8, 4, 8), (4, 8, 0, 4), (0, 4, 2, 4), (2, 4, 0, 2), (0, 2, 1, 2), (1, 2, 0, 1)]
FILES = {
    "png": saved(PHOTO),
    "png with alpha": saved(TRANSLUCENT),
    "grey png": saved(PHOTO.convert("L")),
    "grey png with alpha": saved(TRANSLUCENT.convert("LA")),
    "png of one bit": saved(PHOTO.convert("1")),
    "png with a transparent colour": saved(PHOTO.quantize(16), transparency=3),
    "png of 16 bits": png_of(37, 23, 16, 2, (np.asarray(PHOTO, "u2") * 257).astype(">u2")),
    "interlaced png": png_of(
        37, 23, 8, 2, [line for y, dy, x, dx in ADAM7 for line in np.asarray(PHOTO)[y::dy, x::dx]], interlace=1
    ),
    "jpeg": saved(PHOTO, "JPEG"),
    "progressive jpeg": saved(PHOTO, "JPEG", progressive=True),
    "grey jpeg": saved(PHOTO.convert("L"), "JPEG"),
    "cmyk jpeg": saved(Image.merge("CMYK", TRANSLUCENT.split()), "JPEG"),
    "webp": saved(PHOTO, "WEBP"),
    "lossless webp with alpha": saved(TRANSLUCENT, "WEBP", lossless=True),
    "animated webp": saved(PHOTO, "WEBP", save_all=True, append_images=[picture(37, 23, 2)]),
    "gif": saved(PHOTO, "GIF", interlace=False),
    "interlaced gif with a transparent colour": saved(PHOTO.quantize(16), "GIF", transparency=3, interlace=True),
    "animated gif": saved(PHOTO, "GIF", save_all=True, append_images=[picture(37, 23, 2)]),
}


@pytest.mark.parametrize("name", FILES)
def test_pictures_are_what_pillow_shows(decode, name):
    np.testing.assert_array_equal(decode("image", FILES[name]), as_pillow_shows(FILES[name]))


def test_grey_of_16_bits_keeps_its_shades(decode):
    """Pillow would clip nearly all of them to white."""
    grey = np.asarray(PHOTO.convert("L"))
    file = png_of(37, 23, 16, 0, (grey.astype("u2") * 257).astype(">u2"))
    np.testing.assert_array_equal(decode("image", file)[..., 1], grey)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_every_exif_orientation(decode, kind):
    for orientation in range(10):
        exif = Image.Exif()
        exif.endian = "<>"[orientation % 2]
        exif[271], exif[274] = "a maker", orientation
        file = saved(PHOTO, kind, exif=exif)
        np.testing.assert_array_equal(decode("image", file), as_pillow_shows(file))


def test_resizing_has_pillows_bits(decode):
    random = np.random.default_rng(0)
    shapes = [*random.integers(1, 90, (24, 4)).tolist(), [3, 700, 40, 50], [700, 3, 50, 40]]
    for case, (width, height, new_width, new_height) in enumerate(shapes):
        image = picture(width, height, case)
        expected = image.resize((new_width, new_height), [Image.BILINEAR, Image.BICUBIC, Image.LANCZOS][case % 3])
        np.testing.assert_array_equal(decode("image", saved(image), new_height, new_width, case % 3), expected)


@pytest.mark.parametrize("name", ["png", "jpeg", "progressive jpeg", "webp", "gif"])
def test_a_broken_picture_is_one_error_or_a_picture(decode, name):
    file, random = FILES[name], np.random.default_rng(1)
    for length in (0, 5, 14, len(file) // 2, len(file) - 30):
        error = decode("image", file[:length])
        assert error.startswith("error: the ") and error.count("\n") == 1
    for _ in range(15):
        damaged = bytearray(file)
        damaged[random.integers(min(len(file), 300))] ^= 1 << random.integers(8)
        result = decode("image", bytes(damaged))
        assert result.count("\n") == 1 if isinstance(result, str) else result.size > 0


def test_the_size_is_refused_by_the_header(decode):
    jpeg = FILES["jpeg"].replace(struct.pack(">HH", 23, 37), struct.pack(">HH", 20000, 30000), 1)
    gif = FILES["gif"][:6] + struct.pack("<HH", 30000, 20000) + FILES["gif"][10:]
    for file in (png_of(30000, 20000, 8, 2, []), jpeg, gif):
        assert "is 30000 x 20000, and the limit is" in decode("image", file)
    assert "HEIC" in decode("image", b"\0\0\0\x18ftypheic")


@pytest.mark.parametrize(
    "kind, rate, channels, tolerance",
    [
        ("wav-float", 16000, 1, 0),
        ("wav", 8000, 1, 2e-4),
        ("wav-24", 96000, 3, 2e-4),
        ("flac", 44100, 2, 2e-4),
        ("mp3", 48000, 2, 0.03),
    ],
)
def test_sounds_come_back_at_the_models_rate(decode, kind, rate, channels, tolerance):
    gains = 1 + 0.5 * (np.arange(channels) - (channels - 1) / 2)
    samples = decode("sound", sound_file(chord(1, rate)[:, None] * gains, rate, kind))
    assert len(samples) == 16000
    assert np.abs(samples - chord(1))[500:-500].max() <= tolerance


def test_sounds_that_are_refused(decode):
    flac = sound_file(chord(1), kind="flac")
    for file, cause in [
        (sound_file(np.zeros(5 * 8000 + 1), 8000, "flac"), "longer than 5 seconds"),
        (sound_file(np.array([0, np.nan])), "not finite"),
        (sound_file(chord(0.01), 10), "at 10 Hz"),
        (flac[: len(flac) // 2], "broken"),
        (flac[:20], "broken"),
        (FILES["png"], "not a WAV"),
    ]:
        assert cause in decode("sound", file)
