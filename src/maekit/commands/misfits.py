"""Checking that data suits a model. It imports no torch, as an ONNX file needs these checks too."""

from maekit.commands.config import InferenceConfig
from maekit.common.console import say
from maekit.common.errors import require
from maekit.data.images.preprocessing import Preprocessing, describe_range
from maekit.data.loading.pixels import PixelConfig
from maekit.data.loading.profile import Profile
from maekit.data.sources.source import Source
from maekit.inference.onnx_model import OnnxModel

CHECKED_IMAGES = 16


def onnx_for(source: Source, config: InferenceConfig) -> OnnxModel:
    is_fixed = config.image_size is None and config.pixels == PixelConfig() and config.precision == "auto"
    require(is_fixed, "An ONNX file has its size, pixels and precision built in. Export it again to change them.")
    model = OnnxModel(config.model, config.threads, many_images=source.count > CHECKED_IMAGES)
    require(model.classes, f"{config.model} is an encoder with no trained head.")
    name_misfits(source, model.preprocessing, Profile(source, CHECKED_IMAGES), check_fit=False)
    return model


def name_misfits(source: Source, used: Preprocessing, profile: Profile, check_fit: bool) -> None:
    bands = profile.bands
    require(
        (bands or 3) == used.channels or {bands or 3, used.channels} == {1, 3} or not profile.headers,
        f"{source.name} has {bands or 3} band(s), and the model takes {used.channels}. Fine-tune it on these first.",
    )
    if bands or used.value_range:
        expected = used.value_range or profile.viewed_range(used.channels)
        if profile.is_far_from(expected):
            say(
                f"{source.name} has {describe_range(profile.value_range(used.channels))}, far from the model's "
                f"{describe_range(expected)}. If it is on another scale, give that as --pixels.range."
            )
    if check_fit and not used.squash and profile.is_much_cropped(used.size):
        say("The model's centre crop hides over half of many of these images. --pixels.fit whole shows it everything.")
