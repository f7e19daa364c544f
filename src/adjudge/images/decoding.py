"""From a file's bytes, or a Pillow image, to upright 8-bit RGB."""

import base64
import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from adjudge.errors import RequestError, needs_extra
from adjudge.images.sources import file_bytes

with needs_extra("images"):
    from PIL import ExifTags, Image

MAX_PIXELS = 80_000_000
MAX_ASPECT = 200  # as in the models' own processor
# Pillow's other formats are rare, and one of them starts another program.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")

_TURNS = dict(
    enumerate(
        ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"), 2
    )
)
_WARNINGS_LOCK = threading.Lock()  # all threads share the filters


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except Image.UnidentifiedImageError:
        raise RequestError(f"not a readable image ({', '.join(FORMATS)}); videos are not supported") from None
    except Image.DecompressionBombError:
        raise RequestError(f"the image is far over the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # each decoder fails in its own ways
        raise RequestError(f"the image is corrupt: {error}") from None


class Original:
    """An image as it was given. Only its header is read until `decode` is called."""

    def __init__(self, value: Any) -> None:
        self._given = value if isinstance(value, Image.Image) else file_bytes(value)
        with _refusing():
            image = self._open()
            # A phone's JPEG (MPO) keeps previews and depth maps as further frames. Of a Pillow image, its owner chose.
            moving = image is not self._given and image.format != "MPO" and getattr(image, "is_animated", False)
        self.size = width, height = image.size
        self.area = width * height
        if moving:
            raise RequestError("the file has several frames or pages; videos are not supported, so send still images")
        if self.area > MAX_PIXELS:
            raise RequestError(f"the image has {width:,} x {height:,} pixels; the limit is {MAX_PIXELS:,} in all")
        if not self.area or max(image.size) > MAX_ASPECT * min(image.size):
            raise RequestError(f"the image is too thin: {width:,} x {height:,} pixels; the limit is {MAX_ASPECT} to 1")
        if image.mode in ("I", "F"):
            raise RequestError("the image has 32-bit samples, whose range is unknown; give it 8 or 16 bits")
        if image is self._given:  # its owner may draw on it while the request waits
            with _refusing():
                self._given = _rgb(_upright(image)).copy()

    def decode(self) -> Image.Image:
        if isinstance(self._given, Image.Image):
            return self._given
        with _refusing():
            return _rgb(_upright(self._open()))

    def data_url(self) -> str:
        """The image in a form that JSON can hold."""
        if isinstance(self._given, Image.Image):
            self._given.save(file := io.BytesIO(), "PNG", transparency=None)
            kind, data = "image/png", file.getvalue()
        else:
            kind, data = Image.MIME[self._open().format or ""], self._given
        return f"data:{kind};base64,{base64.b64encode(data).decode()}"

    def _open(self) -> Image.Image:
        if isinstance(self._given, Image.Image):
            return self._given
        with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):  # of metadata, or of a size that is checked here
            return Image.open(io.BytesIO(self._given), formats=FORMATS)


def _upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` would also write the metadata again, and fails on any odd tag in it."""
    image.load()  # a TIFF turns itself here, and then drops the tag
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image.transpose(Image.Transpose[turn]) if turn else image


def _rgb(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip 16 bits at 255, and show the colours that transparent pixels hide."""
    if image.mode.startswith("I;16"):
        samples = np.asarray(image)
        return Image.fromarray(
            np.where(samples == image.info.get("transparency", -1), 255, samples >> 8).astype(np.uint8)
        ).convert("RGB")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    page, layer = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    page.paste(layer, mask=layer)
    return page
