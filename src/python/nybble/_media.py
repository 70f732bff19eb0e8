"""From the pictures and sounds that vLLM's Python API takes to the files that the engine reads."""

import base64
import struct
import zlib
from collections.abc import Mapping
from typing import Any

_PNG_COLOR_TYPES = {1: 0, 3: 2, 4: 6}  # by channels


def _array(value: Any) -> Any:
    import numpy as np  # whoever has an array has this

    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def _png(pixels: bytes, height: int, width: int, channels: int) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    line = width * channels
    lines = b"".join(b"\0" + pixels[row * line : (row + 1) * line] for row in range(height))
    header = struct.pack(">IIBBBBB", width, height, 8, _PNG_COLOR_TYPES[channels], 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(lines, 0)) + chunk(b"IEND", b"")


def _image_file(image: Any) -> bytes:
    if hasattr(image, "getbands"):  # Pillow's
        return _png(image.convert("RGBA").tobytes(), image.height, image.width, 4)
    if hasattr(image, "shape"):
        pixels = _array(image)
        if pixels.ndim == 2:
            pixels = pixels[..., None]
        if pixels.ndim == 3 and pixels.shape[0] in _PNG_COLOR_TYPES and pixels.shape[2] not in _PNG_COLOR_TYPES:
            pixels = pixels.transpose(1, 2, 0)
        if pixels.dtype == "uint8" and pixels.ndim == 3 and pixels.shape[2] in _PNG_COLOR_TYPES:
            return _png(pixels.tobytes(), *pixels.shape)
    raise ValueError("images must be Pillow's, arrays of uint8 with 1, 3 or 4 channels, or the bytes of files")


def _sound_file(sound: Any) -> bytes:
    if not isinstance(sound, tuple) or len(sound) != 2:
        raise ValueError("sounds must be tuples of samples and their rate, or the bytes of files")
    samples, rate = _array(sound[0]), round(sound[1])
    if samples.dtype.kind != "f" or samples.ndim not in (1, 2) or not 0 < rate < 1 << 28:
        raise ValueError("a sound's samples must be floats in one or two dimensions, and its rate above 0")
    if samples.ndim == 2:
        samples = samples.mean(axis=0 if samples.shape[0] < samples.shape[1] else 1)
    data: bytes = samples.astype("<f4").tobytes()
    layout = struct.pack("<IHHIIHH", 16, 3, 1, rate, 4 * rate, 4, 32)
    body = b"WAVEfmt " + layout + b"data" + struct.pack("<I", len(data)) + data
    return b"RIFF" + struct.pack("<I", len(body)) + body


def _encoded(kind: str, item: Any) -> str:
    if not isinstance(item, bytes | bytearray):
        item = _image_file(item) if kind == "image" else _sound_file(item)
    return base64.b64encode(item).decode()


def media_files(data: Mapping[str, Any]) -> dict[str, list[str]]:
    """`multi_modal_data`, with a list of files in base64 for each kind that has any."""
    lists = {kind: items if isinstance(items, list) else [items] for kind, items in data.items() if items is not None}
    for kind, items in lists.items():
        if items and kind not in ("image", "audio"):
            raise ValueError(f"multi_modal_data has {kind!r}, but only 'image' and 'audio' are supported")
    return {kind: [_encoded(kind, item) for item in items] for kind, items in lists.items() if items}


def with_inline_images(message: Any) -> Any:
    """A message whose parts of the type image_pil have become data URLs."""

    def inline(part: Any) -> Any:
        if not isinstance(part, Mapping) or "image_pil" not in part:
            return part
        return {"type": "image_url", "image_url": "data:image/png;base64," + _encoded("image", part["image_pil"])}

    if not isinstance(message, Mapping) or not isinstance(message.get("content"), list):
        return message
    return {**message, "content": [inline(part) for part in message["content"]]}
