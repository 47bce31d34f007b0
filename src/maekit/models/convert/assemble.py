"""What the readers of other libraries' weights share, once the tensors have timm's names."""

from maekit.models.convert.keys import Weights, under
from maekit.models.spec import Model, ModelSpec, Pretraining, build, load_strictly


def depth_of(weights: Weights) -> int:
    return 1 + max(int(name.split(".")[1]) for name in weights if name.startswith("blocks."))


def mae_settings(weights: Weights, heads: int, mask_ratio: float, normalised: bool) -> Pretraining | None:
    decoder = under("decoder.", weights)
    if "blocks.0.mlp.fc1.weight" not in decoder:
        return None
    hidden, width = decoder["blocks.0.mlp.fc1.weight"].shape
    shape = {"kind": "self", "width": width, "depth": depth_of(decoder), "heads": heads, "mlp_ratio": hidden / width}
    return {"method": "mae", "decoder": shape, "mask_ratio": mask_ratio, "norm_pix_loss": normalised}


def assemble(spec: ModelSpec, weights: Weights, origin: str) -> Model:
    decoder = under("decoder.", weights) if spec.pretraining else {}
    encoder = {name: tensor for name, tensor in weights.items() if not (decoder and name.startswith("decoder."))}
    network = build(spec, weight_init="skip")
    if spec.is_distilled and spec.classes and "head_dist.weight" not in encoder:
        # `DeiTForImageClassification` reads the class token alone. Averaged with a zero head, a doubled one does too.
        for part in ("weight", "bias"):
            encoder[f"head_dist.{part}"] = encoder[f"head.{part}"] * 0
            encoder[f"head.{part}"] = encoder[f"head.{part}"] * 2
    load_strictly(network, encoder, origin)
    return Model(spec, network, decoder)
