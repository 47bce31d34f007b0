"""What the commands that run a model over images share: their settings, and fitting the model to the data."""

from dataclasses import dataclass, field, replace

from timm.layers import to_2tuple

from maekit.common.console import say
from maekit.common.errors import require, require_positive
from maekit.common.settings import EXECUTION, LOCATION, MAIN
from maekit.data.images.preprocessing import Preprocessing, describe_range
from maekit.data.loading.pixels import PixelConfig, with_fit, with_values_of_data
from maekit.data.loading.profile import Profile
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.source import Source
from maekit.models.adapt import sensible_size, with_preprocessing
from maekit.models.load import load_model, require_classifier
from maekit.models.spec import Model
from maekit.runtime.devices import DeviceConfig

_CHECKED_IMAGES = 16


@dataclass(frozen=True, kw_only=True)
class InferenceConfig(DeviceConfig):
    model: str = field(metadata=MAIN | LOCATION)
    """A run folder, a model folder, a checkpoint file or a Hub id."""
    data: str = field(metadata=MAIN | LOCATION)
    """Shards, an image folder, one image, a label table, a URL or a Hugging Face data set."""
    batch_size: int | None = field(default=None, metadata=EXECUTION)
    """Images per device at a time. By default, what suits the device."""
    image_size: int | tuple[int, int] | None = None
    """Run the model at another size: one side, or [height,width]."""
    pixels: PixelConfig = field(default_factory=PixelConfig)
    source: SourceOptions = field(default_factory=SourceOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "batch_size")
        require(not self.image_size or min(to_2tuple(self.image_size)) > 0, "--image_size must be positive.")


def model_for(source: Source, config: InferenceConfig, *, as_classifier: bool) -> Model:
    """With its stored preprocessing, unless a flag overrides it.

    Features from published 8-bit weights are the exception: for other data, they take its bands and measured range.
    """
    size = to_2tuple(config.image_size) if config.image_size else None
    model = load_model(config.model, size)
    if as_classifier:
        require_classifier(model, config.model)
    stored, profile = model.spec.preprocessing, Profile(source, _CHECKED_IMAGES)
    used = replace(stored, size=size or sensible_size(model, config.model))
    if profile.bands and not (as_classifier or stored.value_range or (model.spec.lineage and profile.bands in (1, 3))):
        used = with_values_of_data(used, Profile(source), config.pixels)
        say(f"{config.model} was made for 8-bit images, so it is given this data's {used.describe()}.")
    else:
        used = used.with_channels(config.pixels.channels or used.channels)
        used = replace(used, value_range=config.pixels.value_range(used.channels) or used.value_range)
        name_misfits(source, used, profile, config.pixels.fit is None)
    return with_preprocessing(model, with_fit(used, config.pixels.fit) if config.pixels.fit else used)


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
