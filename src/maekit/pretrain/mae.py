"""The `mae` stage: masked-autoencoder pretraining of a ViT."""

from dataclasses import asdict, dataclass, field, replace
from functools import partial

from maekit.cli.command import Command
from maekit.common.console import say
from maekit.common.errors import require
from maekit.models.adapt import resample_positions
from maekit.models.spec import Model, ModelSpec, Pretraining
from maekit.objectives.mae.decoders import DecoderConfig
from maekit.objectives.mae.initialise import start_local
from maekit.objectives.mae.model import initialise_encoder
from maekit.objectives.pretrained import masked_model
from maekit.pretrain.masked import PretrainConfig, open_unlabelled, pretrain, with_decoder_of_init
from maekit.runtime.devices import start_runtime
from maekit.training.backbone import starting_model
from maekit.training.run_folder import RunFolder

_RECIPES_BY_COUNT = ((20_000, "few_images"), (500_000, "vit_small_fast"))


@dataclass(frozen=True, kw_only=True)
class MaeConfig(PretrainConfig):
    """Pretrain a ViT on unlabelled images as a masked autoencoder."""

    norm_pix_loss: bool | None = None
    """Predict each patch normalised by its own mean and variance. By default true, or as in --init."""
    predict_ratio: float | None = None
    """With the cross-attention decoder, the share of all patches to predict. By default every hidden one."""
    decoder: DecoderConfig = field(default_factory=DecoderConfig)
    local_start: bool = False
    """Without --init, start each attention head looking at a neighbouring patch. It helps short runs at 32 px."""

    def recipe_for_photos(self, count: int) -> str:
        return next((recipe for most, recipe in _RECIPES_BY_COUNT if count < most), "vit_base")


def run(config: MaeConfig) -> RunFolder:
    require(
        config.predict_ratio is None or 0 < config.predict_ratio <= config.mask_ratio,
        "--predict_ratio must be above 0 and at most --mask_ratio.",
    )
    runtime, sources = start_runtime(config), open_unlabelled(config)
    start = starting_model(config, partial(_encoder_spec, config))
    vit, init = start.model.network, start.init
    if init is None:
        require(vit.embed_dim % 4 == 0, "The ViT's width must be a multiple of 4, for its position table.")
        initialise_encoder(vit)
    elif init.decoder:
        grids = init.network.patch_embed.grid_size, vit.patch_embed.grid_size
        start = with_decoder_of_init(start, pos_embed=resample_positions(init.decoder["pos_embed"], *grids))
    # The paper's decoder attends to all hidden patches, so it gains nothing by predicting fewer.
    partial_prediction = start.model.spec.decoder_kind == "cross"
    objective = masked_model(start.model, predict_ratio=config.predict_ratio if partial_prediction else None)
    if config.local_start and init is None:
        start_local(objective)
    elif config.local_start:
        say("The weights come from --init, so --local_start is left out.")
    return pretrain("mae", config, runtime, start, sources, objective)


def _encoder_spec(config: MaeConfig, spec: ModelSpec, init: Model | None) -> ModelSpec:
    require(not spec.is_swin, "MAE drops patches, which a Swin cannot do. Use `maekit simmim` (pretrain/simmim.py).")
    require(spec.is_plain_vit, f"MAE needs a plain ViT, such as vit_base_patch16_224, not {spec.architecture}.")
    inherited = init.spec.pretraining if init and init.decoder else None
    normalised = inherited["norm_pix_loss"] if inherited else True
    decoder = config.decoder
    if decoder.kind == "self" and decoder.hog:
        say("The paper's decoder predicts only pixels, as in transformers, so --decoder.hog is left out.")
        decoder = replace(decoder, hog=0.0)
    settings = Pretraining(
        method="mae",
        decoder=inherited["decoder"] if inherited else asdict(decoder),
        mask_ratio=config.mask_ratio,
        norm_pix_loss=normalised if config.norm_pix_loss is None else config.norm_pix_loss,
    )
    return replace(spec, args=spec.args_without_pooling, classes=(), multi_label=False, pretraining=settings)


mae = Command("mae", MaeConfig, run)

if __name__ == "__main__":
    mae.main()
