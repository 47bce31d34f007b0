"""Leaving plain JPEGs for the device, which decodes a whole batch in one call: nvJPEG on CUDA."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from maekit.common.errors import MaekitError, abridged, first_line
from maekit.data.images.decode import Picture
from maekit.data.images.pillow import open_image
from maekit.data.loading.device_crop import crop_into
from maekit.data.loading.views import Crop

_MAX_SIDE = 1600  # past this, a worker's reduced-scale decode is the cheaper one


@dataclass(frozen=True)
class DeviceCrop:
    row: int
    path: str
    crop: Crop


def require_device_decoder() -> None:
    try:
        from torchcodec.decoders import decode_jpeg  # noqa: F401
    except ImportError:
        raise MaekitError("--gpu.nvjpeg needs `pip install 'torchcodec>=1'`.") from None


def suits_device(picture: Picture) -> bool:
    """Raises `UnreadableImage` for damaged headers, which on the device would stop the run."""
    return picture.is_plain_jpeg and max(open_image(picture.data).size) <= _MAX_SIDE


class UndecodedRows:
    def __init__(self, jpegs: dict[bytes, list[DeviceCrop]]) -> None:
        # One tensor, as those reach the main process through shared memory rather than a pipe.
        self.data = torch.frombuffer(bytearray().join(jpegs), dtype=torch.uint8)
        self.lengths, self.crops = [len(jpeg) for jpeg in jpegs], list(jpegs.values())

    def __call__(self, images: Tensor) -> None:
        """Fill these rows of (B, 3, H, W) uint8 images."""
        decoded = self._decoded(images.device)
        views = [(index, view) for index, views in enumerate(self.crops) for view in views]
        crop_into(images, decoded, [(view.row, index, view.crop) for index, view in views])

    def _decoded(self, device: torch.device) -> Sequence[Tensor]:
        from torchcodec.decoders import decode_jpeg

        try:
            return list(decode_jpeg(list(self.data.split(self.lengths)), device=device))
        except RuntimeError as error:
            paths = abridged(views[0].path for views in self.crops)
            raise MaekitError(
                f"The device could not decode the batch of {paths}: {first_line(error)} Resume without --gpu.nvjpeg."
            ) from None
