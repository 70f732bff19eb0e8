"""Pictures and sounds for tests, as arrays, files and URLs."""

import base64
import ctypes
import io
import tempfile

import numpy as np
from PIL import Image, ImageDraw

# libsndfile's codes.
SOUND_FORMATS = {"wav": 0x010002, "wav-24": 0x010003, "wav-float": 0x010006, "flac": 0x170002, "mp3": 0x230082}


def picture(width, height, seed=0):
    """Smooth colours under noise, so that both resizing and the order of patches show."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (3, 4, 3), np.uint8)).resize((width, height))
    return Image.fromarray((0.7 * np.asarray(coarse) + random.integers(0, 76, (height, width, 3))).astype(np.uint8))


def drawing(name):
    """Something that a trained model can describe."""
    image = Image.new("RGB", (400, 300) if name == "circle" else (640, 240), "white")
    draw = ImageDraw.Draw(image)
    if name == "circle":
        draw.ellipse((100, 50, 300, 250), "red")
    else:
        draw.rectangle((40, 50, 180, 190), "blue")
        draw.polygon([(400, 200), (600, 200), (500, 40)], "green")
    return image


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(file, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(file).decode()}"


def image_part(image):
    return {"type": "image_url", "image_url": {"url": data_url(image if isinstance(image, bytes) else saved(image))}}


def chord(seconds, rate=16000):
    time = np.arange(round(seconds * rate)) / rate
    return (0.3 * np.sin(2 * np.pi * 440 * time) + 0.2 * np.sin(2 * np.pi * 1234 * time * (1 + time / 8))).astype("f4")


def sound_file(samples, rate=16000, kind="wav-float"):
    """`samples` has a column for each channel, or is flat."""

    class Info(ctypes.Structure):
        _fields_ = [("frames", ctypes.c_int64), ("numbers", ctypes.c_int * 5)]

    library = ctypes.CDLL("libsndfile.so.1")
    library.sf_open.restype = ctypes.c_void_p
    samples = np.ascontiguousarray(samples, "f4").reshape(len(samples), -1)
    with tempfile.NamedTemporaryFile() as file:
        info = Info(0, (rate, samples.shape[1], SOUND_FORMATS[kind]))
        sound = ctypes.c_void_p(library.sf_open(file.name.encode(), 0x20, ctypes.byref(info)))
        assert library.sf_writef_float(sound, samples.ctypes, ctypes.c_int64(len(samples))) == len(samples)
        library.sf_close(sound)
        return file.read()


def sound_part(file):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(file).decode(), "format": "wav"}}
