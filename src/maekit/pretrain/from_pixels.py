"""The settings of `mae`, and its plain method: predicting pixels. The loss is in objectives/mae/model.py."""

from dataclasses import asdict, dataclass, field, replace

from maekit.common.errors import require, require_positive
from maekit.common.settings import LOCATION, MAIN, Given, flat_fields
from maekit.models.adapt import resample_positions
from maekit.models.spec import Pretraining
from maekit.objectives.mae.decoders import DecoderConfig
from maekit.objectives.mae.initialise import initialise_encoder, start_local
from maekit.objectives.mae.model import MaskedAutoencoder
from maekit.pretrain.masked import MaskedPretraining, PretrainConfig
from maekit.runtime.devices import Runtime
from maekit.training.inputs import Inputs
from maekit.training.method import Unused

_RECIPES_BY_COUNT = ((20_000, "few_images"), (500_000, "vit_small_fast"))


@dataclass(frozen=True, kw_only=True)
class MaeConfig(PretrainConfig):
    """Pretrain a ViT on unlabelled images as a masked autoencoder."""

    teacher: Given | None = field(default=None, metadata=MAIN | LOCATION)
    """A ViT or CNN whose features to predict: a Hub id, or a run or model folder."""
    teacher_size: int | None = None
    """The side of the teacher's input. By default a CNN's own, and for a ViT the one with as many patches as ours."""
    teacher_share: float = 0.9
    """The share of the loss that comes from predicting the teacher's features. The hidden patches have the rest."""
    mask_ratio: float = 0.75
    """The share of each image's patches that is hidden."""
    norm_pix_loss: bool | None = None
    """Predict each patch normalised by its own mean and variance. By default true, or as in --init."""
    predict_ratio: float | None = None
    """With the cross-attention decoder, the share of all patches to predict. By default every hidden one."""
    decoder: DecoderConfig = field(default_factory=DecoderConfig)
    local_start: bool = False
    """Without --init, start each attention head looking at a neighbouring patch. It helps short runs at 32 px."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "teacher_size")
        require(0 < self.teacher_share <= 1, "--teacher_share must be above 0 and at most 1.")
        require(0 < self.mask_ratio < 1, "--mask_ratio must be between 0 and 1.")
        require(self.predict_ratio is None or 0 < self.predict_ratio < 1, "--predict_ratio must be between 0 and 1.")

    def default_recipe(self, inputs: Inputs) -> str:
        return "taught" if self.teacher and not self.init else super().default_recipe(inputs)

    def recipe_for_photos(self, count: int) -> str:
        return next((recipe for limit, recipe in _RECIPES_BY_COUNT if count < limit), "vit_base")


class FromPixels(MaskedPretraining):
    """Builds the masked autoencoder from the settings, and from what --init brings."""

    config: MaeConfig
    objective_type = MaskedAutoencoder

    def __init__(self, config: MaeConfig, inputs: Inputs, runtime: Runtime) -> None:
        super().__init__(config, inputs, runtime)
        spec = self.backbone()
        require(not spec.is_swin, "MAE drops patches, which a Swin cannot. Use `maekit simmim` (pretrain/simmim.py).")
        require(spec.is_plain_vit, f"MAE needs a plain ViT, such as vit_base_patch16_224, not {spec.architecture}.")
        self.inherited = (
            self.init.spec.pretraining if self.init and self.init.spec.decoder_kind and self.init.decoder else None
        )
        self.decoder = decoder = self._decoder_config()
        normalise = config.norm_pix_loss
        if normalise is None:
            normalise = self.inherited["norm_pix_loss"] if self.inherited else True

        pretraining = Pretraining(
            method=MaskedAutoencoder.method,
            decoder=self.inherited["decoder"] if self.inherited else asdict(decoder),
            mask_ratio=config.mask_ratio,
            norm_pix_loss=normalise,
        )
        spec = replace(spec, args=spec.args_without_pooling, classes=(), multi_label=False, pretraining=pretraining)
        model = self.starting_model(spec)
        if self.init is None:
            initialise_encoder(model.network)
        predict_ratio = config.predict_ratio if decoder.kind == "cross" else None
        self.objective = self.objective_type(model, decoder, config.mask_ratio, normalise, predict_ratio)

        if self.init:
            weights = dict(self.init.decoder)
            if weights:
                grids = self.init.network.patch_embed.grid_size, self.objective.grid
                weights["pos_embed"] = resample_positions(weights["pos_embed"], *grids)
            self.start_decoder(weights)
        elif config.local_start:
            start_local(self.objective)

    def unused_settings(self) -> Unused:
        yield from super().unused_settings()
        for name in () if self.config.teacher else ("teacher_size", "teacher_share"):
            yield name, "there is no --teacher"
        if self.decoder.kind == "self":
            yield "predict_ratio", "the paper's decoder attends to all hidden patches, so it predicts them all"
            yield "decoder.hog", "the paper's decoder predicts only pixels"
        if (self.config.predict_ratio or 0) > self.config.mask_ratio:
            yield "predict_ratio", "it is above --mask_ratio, so every hidden patch is predicted"
        if self.init:
            yield "local_start", "the weights come from --init"
        if self.inherited:
            for name, _ in flat_fields(DecoderConfig, "decoder."):
                yield name, "the decoder comes from --init"

    def _decoder_config(self) -> DecoderConfig:
        if self.inherited:
            return DecoderConfig(**self.inherited["decoder"])
        # With pixels alone, the paper's decoder can be exported to transformers.
        return self.config.decoder if self.config.decoder.kind == "cross" else replace(self.config.decoder, hog=0.0)
