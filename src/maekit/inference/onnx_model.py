"""An exported ONNX file as a model. It imports no torch, which would take longer than all the rest."""

import json
from collections.abc import Iterable, Iterator, Sized
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from joblib import cpu_count

from maekit.common.console import Bar
from maekit.common.errors import MaekitError, UnreadableImage, first_line, require
from maekit.common.parallel import in_threads
from maekit.data.images.centre import AnyPicture, centre_view, enough_pixels, open_picture
from maekit.data.images.preprocessing import Preprocessing
from maekit.data.images.raster import with_bands
from maekit.data.images.scaled import ScaledPicture
from maekit.data.images.unreadable import Unreadable
from maekit.data.sources.source import Contents, Source
from maekit.inference.loaded import LoadedModel, OutputKind

_AHEAD = 4  # images for each thread


class OnnxModel(LoadedModel):
    """Images go through one at a time, as their sizes may differ, and so that int8 scores depend on no other image."""

    def __init__(self, name: str, threads: int | None = None, many_images: bool = False) -> None:
        """With `many_images`, each core takes whole images, which is quicker than sharing each among the cores."""
        require(find_spec("onnxruntime"), "Running an ONNX file needs `pip install onnxruntime`.")
        import onnxruntime

        file = Path(name).expanduser()
        require(file.is_file(), f"The model {name} does not exist. Check the path.")
        self._threads = threads or cpu_count()
        self._many_images = many_images
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1 if many_images else self._threads
        options.log_severity_level = 3
        try:
            self.network = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # the runtime's errors have no common base
            raise MaekitError(f"The ONNX file {name} is damaged: {first_line(error)}") from None
        self.metadata = self.network.get_modelmeta().custom_metadata_map
        require(
            {"labels", "preprocessing", "activation"} <= self.metadata.keys(),
            f"{name} was not made by `maekit export`.",
        )
        self.classes = tuple(json.loads(self.metadata["labels"]))
        self.multi_label = self.metadata["activation"] == "sigmoid"
        self.preprocessing = Preprocessing.from_metadata(json.loads(self.metadata["preprocessing"]))
        self._input = self.network.get_inputs()[0].name
        self.preprocesses = self._input == "image"
        self.unreadable: dict[str, str] = {}

    def outputs(self, images: Iterable[Any], output: OutputKind) -> Iterator[np.ndarray]:
        require(output == "scores" or not self.classes, "A classifier's ONNX file gives only scores.")
        run = partial(self._viewed, self._run)
        if isinstance(images, Sized) and len(images) == 1:
            return map(run, enumerate(images))
        return in_threads(run, enumerate(images), self._threads, _AHEAD * self._threads)

    def over(self, source: Source, title: str) -> Iterator[tuple[int, str, np.ndarray]]:
        """The position, path and output of each image. Bad files go to `unreadable`."""
        unreadable = Unreadable(source.count)
        self.unreadable = unreadable.files
        samples = (
            (contents, index)
            for contents in map(source.open_shard, range(len(source.shards)))
            for index in range(len(contents.paths))
        )

        def run(sample: tuple[Contents, int]) -> tuple[str, np.ndarray | UnreadableImage]:
            contents, index = sample
            try:
                return contents.paths[index], self._run(open_picture(contents.read(index), self.preprocessing))
            except UnreadableImage as error:
                return contents.paths[index], error

        threads = self._threads if self._many_images else 1
        with Bar(title, source.count) as bar:
            for position, (path, result) in enumerate(in_threads(run, samples, threads, _AHEAD * threads)):
                if isinstance(result, UnreadableImage):
                    unreadable.add({path: str(result)})
                else:
                    yield position, path, result
                bar.advance()
        unreadable.summarise()

    def _run(self, picture: AnyPicture) -> np.ndarray:
        outputs = self.network.run(None, {self._input: self.input_for(picture)[None]})[0][0]
        if self.preprocesses or not self.classes:
            return outputs
        return np.exp(-np.logaddexp(0, -outputs) if self.multi_label else outputs - np.logaddexp.reduce(outputs))

    def input_for(self, picture: AnyPicture) -> np.ndarray:
        return (
            plain_pixels(picture, self.preprocessing) if self.preprocesses else normalised(picture, self.preprocessing)
        )


def normalised(picture: AnyPicture, preprocessing: Preprocessing) -> np.ndarray:
    """(C, H, W), as the network takes it."""
    mean, std = np.array([preprocessing.mean, preprocessing.std], np.float32)[..., None, None]
    pixels = with_bands(centre_view(picture, preprocessing).transpose(2, 0, 1), preprocessing.channels)
    return (np.ascontiguousarray(pixels, np.float32) / 255 - mean) / std


def plain_pixels(picture: AnyPicture, preprocessing: Preprocessing) -> np.ndarray:
    """(H, W, C), as a file with its own preprocessing takes it."""
    if isinstance(picture, ScaledPicture):
        return picture.stored_values().transpose(1, 2, 0)
    return enough_pixels(picture, preprocessing)
