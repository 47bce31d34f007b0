"""The formats that can hold more than 8 bits or three bands: TIFF, NumPy arrays, DICOM and 16-bit PNG."""

import io
import struct
from importlib.util import find_spec

import imagecodecs
import numpy as np

from maekit.common.errors import MaekitError, UnreadableImage, first_line, require
from maekit.data.images.raster import Raster, bands_first, not_one_picture
from maekit.data.images.tiff import TIFF_STARTS, open_tiff

_PNG_START, _NPY_START = b"\x89PNG", b"\x93NUMPY"
_PNG_BANDS = {2: 3, 4: 1, 6: 3}  # by colour type, without alpha. Pillow keeps all 16 bits of plain grey


def open_raster(data: bytes) -> Raster | None:
    """None for any file that is Pillow's to read."""
    try:
        if data[128:132] == b"DICM":  # its preamble may look like a TIFF's
            return _open_dicom(data)
        if data.startswith(TIFF_STARTS):
            return open_tiff(data)
        if data.startswith(_NPY_START):
            return _open_array(data)
        return _open_png(data) if data.startswith(_PNG_START) else None
    except MaekitError:
        raise
    except Exception as error:  # parsers fail in many ways
        raise UnreadableImage(f"cut short or damaged ({first_line(error)})") from None


def _open_png(data: bytes) -> Raster | None:
    width, height, bits, colour_type = struct.unpack_from(">IIBB", data, 16)
    if bits != 16 or not (bands := _PNG_BANDS.get(colour_type)):
        return None
    return Raster(
        "png",
        (bands, height, width),
        np.dtype(np.uint16),
        lambda: imagecodecs.png_decode(data).transpose(2, 0, 1)[:bands],
    )


def _open_array(data: bytes) -> Raster:
    """Only the header is parsed and the numbers viewed, so nothing is ever unpickled."""
    file = io.BytesIO(data)
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    stored_shape, is_fortran, dtype = read_header(file)
    if len(stored_shape) < 2:
        raise UnreadableImage("it is a list of numbers, not a picture")
    shape, to_bands = bands_first(stored_shape)

    def decode() -> np.ndarray:
        return to_bands(np.ndarray(stored_shape, dtype, data, file.tell(), order="F" if is_fortran else "C"))

    return Raster("npy", shape, dtype.newbyteorder("="), decode)


def _open_dicom(data: bytes) -> Raster:
    """In the modality's units, such as Hounsfield's, and with larger values brighter."""
    require(find_spec("pydicom"), "DICOM files need maekit's `dicom` extra. In a checkout: pip install '.[dicom]'")
    import pydicom

    header = pydicom.dcmread(io.BytesIO(data))
    if (frames := int(header.get("NumberOfFrames") or 1)) > 1:
        raise not_one_picture(f"a DICOM file of {frames} frames")
    has_palette = header.PhotometricInterpretation == "PALETTE COLOR"
    bands = 3 if has_palette else header.SamplesPerPixel
    is_8_bit = header.BitsAllocated == 8 and not has_palette and float(header.get("RescaleSlope") or 1) == 1
    dtype = np.dtype(np.uint8 if is_8_bit and not header.get("RescaleIntercept") else np.float32)

    def decode() -> np.ndarray:
        stored = header.pixel_array
        values = pydicom.pixels.apply_color_lut(stored, header) if has_palette else stored
        if header.PhotometricInterpretation == "MONOCHROME1":
            values = (-1 if header.PixelRepresentation else 2**header.BitsStored - 1) - values
        values = pydicom.pixels.apply_modality_lut(values, header).astype(dtype)
        if dtype.kind == "f" and (padding := header.get("PixelPaddingValue")) is not None:
            values[stored == padding] = np.nan
        return values if bands == 1 else values.transpose(2, 0, 1)

    return Raster("dcm", (bands, header.Rows, header.Columns), dtype, decode)
