"""Loading a model for some data."""

from dataclasses import replace

from timm.layers import to_2tuple

from maekit.commands.config import InferenceConfig
from maekit.commands.misfits import CHECKED_IMAGES, name_misfits
from maekit.common.console import say
from maekit.data.loading.pixels import with_fit, with_values_of_data
from maekit.data.loading.profile import Profile
from maekit.data.sources.source import Source
from maekit.models.adapt import sensible_size, with_preprocessing
from maekit.models.load import load_model, require_classifier
from maekit.models.spec import Model


def model_for(source: Source, config: InferenceConfig, *, as_classifier: bool) -> Model:
    """With its stored preprocessing, unless a flag overrides it.

    Features from published 8-bit weights are the exception: for other data, they take its bands and measured range.
    """
    size = to_2tuple(config.image_size) if config.image_size else None
    model = load_model(config.model, size)
    if as_classifier:
        require_classifier(model, config.model)
    stored, profile = model.spec.preprocessing, Profile(source, CHECKED_IMAGES)
    used = replace(stored, size=size or sensible_size(model, config.model))
    if profile.bands and not (as_classifier or stored.value_range or (model.spec.lineage and profile.bands in (1, 3))):
        used = with_values_of_data(used, Profile(source), config.pixels)
        say(f"{config.model} was made for 8-bit images, so it is given this data's {used.describe()}.")
    else:
        used = used.with_channels(config.pixels.channels or used.channels)
        used = replace(used, value_range=config.pixels.value_range(used.channels) or used.value_range)
        name_misfits(source, used, profile, config.pixels.fit is None)
    return with_preprocessing(model, with_fit(used, config.pixels.fit) if config.pixels.fit else used)
