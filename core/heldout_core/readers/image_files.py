"""From an image file to the value of an image column, and from that value to pixels.

Pillow is imported where it is used, since the light install reads tables without it.
"""

import io
import re
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from heldout_core import limits
from heldout_core.errors import InvalidInput

if TYPE_CHECKING:
    from PIL import Image

# Pillow has many more decoders, and some of them start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")
IMAGE_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF.{4}WEBP|II\*\0|MM\0\*|BM.{4}\0{4}|GIF8[79]a"
    rb"|.{4}ftyp(avif|hei[cx]|mif1)|P[456]\s+(#.*\n)?\d+\s+\d+\s",
    re.DOTALL,
)
# A backbone takes 224 pixels, commonly cropped from 256.
MAX_SHORT_SIDE, MAX_LONG_SIDE = 256, 768
JPEG_QUALITY = 95
MAX_HEADER_BYTES = 1024
EXIF_ORIENTATION_TAG = 274
_HAS_PILLOW = find_spec("PIL") is not None
# Scanners and microscopes often store 12 bits in 16.
_WHITE_LEVELS = (2**8 - 1, 2**12 - 1, 2**16 - 1)
_GRAYSCALE_MODES = ("1", "L", "LA", "La")
_PIXEL_LIMIT_ADVICE = f"the limit is {limits.IMAGE_PIXELS:,} pixels. Scale it down."


class CorruptImage(InvalidInput):
    """A file that cannot be decoded."""


def normalize_image(content: bytes, file_name: str) -> bytes:
    """Return a JPEG or PNG that is upright, opaque, 8-bit RGB or grayscale, and of bounded size.

    Only an image that is scaled down is compressed with loss. `file_name` is for error messages.
    """
    if not _HAS_PILLOW:
        raise InvalidInput(f"Reading '{file_name}' needs Pillow. Run `pip install pillow`.", "file")
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(content), formats=FORMATS) as image:
            # `open` has read only the header.
            if image.width * image.height > limits.IMAGE_PIXELS:
                size = f"{image.width:,} by {image.height:,}"
                raise InvalidInput(f"'{file_name}' is {size}, and {_PIXEL_LIMIT_ADVICE}", "file")
            return _convert_image(image, content)
    except InvalidInput:
        raise
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise InvalidInput(f"'{file_name}' is too large: {_PIXEL_LIMIT_ADVICE}", "file") from None
    except UnidentifiedImageError:
        message = f"'{file_name}' is not an image in one of the formats {', '.join(FORMATS)}."
        raise CorruptImage(message, "file") from None
    except MemoryError:
        raise
    except Exception as error:
        # Decoders raise arbitrary exception types on invalid input.
        raise CorruptImage(f"'{file_name}' is corrupt ({str(error)[:100]}).", "file") from None


def decode_image(value: bytes) -> Image.Image:
    """Decode a result of `normalize_image`. The mode is `RGB` or `L`."""
    from PIL import Image

    image = Image.open(io.BytesIO(value), formats=("JPEG", "PNG"))
    image.load()
    return image


def _convert_image(image: Image.Image, content: bytes) -> bytes:
    from PIL import Image, ImageOps

    scale = min(MAX_SHORT_SIDE / min(image.size), MAX_LONG_SIDE / max(image.size), 1)
    size = _scale_size(image.size, scale)
    # A JPEG decodes faster at a fraction of its size. Twice the final size avoids aliasing.
    image.draft(None, (2 * size[0], 2 * size[1]))
    image.load()
    if scale == 1 and _is_normalized(image, len(content)):
        return content
    converted = _convert_mode(image)
    converted = converted.resize(size, Image.Resampling.LANCZOS, reducing_gap=3)
    # Only the orientation is passed on, since `exif_transpose` fails on other malformed tags.
    converted.info = {}
    converted.getexif()[EXIF_ORIENTATION_TAG] = _get_orientation(image)
    converted = ImageOps.exif_transpose(converted)
    buffer = io.BytesIO()
    if scale < 1:
        converted.save(buffer, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    else:
        converted.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _scale_size(size: tuple[int, int], scale: float) -> tuple[int, int]:
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def _get_orientation(image: Image.Image) -> int:
    return int(image.getexif().get(EXIF_ORIENTATION_TAG, 1))


def _is_normalized(image: Image.Image, byte_count: int) -> bool:
    return (
        image.format in ("JPEG", "PNG")
        and image.mode in ("RGB", "L")
        and not image.has_transparency_data
        and not _is_mask(image)
        and _get_orientation(image) == 1
        and byte_count <= image.width * image.height * len(image.mode) + MAX_HEADER_BYTES
    )


def _is_mask(image: Image.Image) -> bool:
    """Pixels of only 0 and 1 mean black and white, as they do in an array."""
    return image.mode == "L" and image.getextrema()[1] == 1


def _convert_mode(image: Image.Image) -> Image.Image:
    from PIL import Image

    if image.mode.startswith(("I", "F")) or _is_mask(image):
        return Image.fromarray(_reduce_bit_depth(np.asarray(image, dtype=np.float32)))
    mode = "L" if image.mode in _GRAYSCALE_MODES else "RGB"
    if not image.has_transparency_data:
        return image.convert(mode)
    foreground = image.convert("RGBA")
    composite = Image.alpha_composite(Image.new("RGBA", image.size, "white"), foreground)
    if composite.convert("L").getextrema() == (255, 255):
        # A white drawing would vanish.
        composite = Image.alpha_composite(Image.new("RGBA", image.size, "black"), foreground)
    return composite.convert(mode)


def _reduce_bit_depth(values: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Pillow's own conversion clips at 255, which leaves most 16-bit images white."""
    values = np.nan_to_num(values, posinf=0, neginf=0)
    values -= values.min(initial=0)
    maximum = float(values.max())
    white_level = next((level for level in (1, *_WHITE_LEVELS) if maximum <= level), maximum)
    return np.rint(values * (255 / white_level)).astype(np.uint8)
