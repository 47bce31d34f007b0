"""Everything about a model except its weights, and the timm network that it describes."""

import difflib
import re
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NotRequired, Self, TypedDict

import numpy as np
import timm
from timm.data import ImageNetInfo
from torch import Tensor, nn

from maekit.common.errors import MaekitError, abridged, first_line, require
from maekit.data.images.geometry import Size
from maekit.data.images.preprocessing import Preprocessing

FORMAT_VERSION = 2  # of model folders and checkpoints. 2 brings value ranges, and other channels than three
# Width to: name, depth, heads.
VIT_SIZES = {192: ("tiny", 12, 3), 384: ("small", 12, 6), 768: ("base", 12, 12), 1024: ("large", 24, 16)}
_MASKED = ("mae", "simmim")  # the stages that read no labels


class Pretraining(TypedDict):
    """The method and settings that a model's decoder belongs to."""

    method: str
    mask_ratio: float
    decoder: NotRequired[dict[str, Any]]  # MAE only: the fields of a `DecoderConfig`
    norm_pix_loss: NotRequired[bool]  # MAE only


@dataclass(frozen=True)
class ModelSpec:
    """How to build a network, how to feed it, what its outputs mean, and where it came from."""

    architecture: str
    preprocessing: Preprocessing
    args: dict[str, Any] = field(default_factory=dict)  # for timm, beyond the input's shape and the number of classes
    classes: tuple[str, ...] = ()  # none for an encoder
    multi_label: bool = False
    license: str | None = None
    base_model: str | None = None  # the Hub id of the published weights that it descends from
    lineage: tuple[dict[str, Any], ...] = ()  # one entry per training stage, free of local paths
    pretraining: Pretraining | None = None

    def to_json(self) -> dict[str, Any]:
        """Flat, as checkpoints store it."""
        stored = asdict(self)
        preprocessing = {name: value for name, value in stored.pop("preprocessing").items() if value is not None}
        return stored | {"image_size": preprocessing.pop("size"), **preprocessing}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        values = {name: as_tuples(value) for name, value in stored.items()}
        values["size"] = values.pop("image_size")
        own = {field.name: values.pop(field.name) for field in fields(Preprocessing) if field.name in values}
        return cls(preprocessing=Preprocessing(**own), **values)

    @property
    def format_version(self) -> int:
        """The lowest that can hold it, so that earlier releases open all that they can read right."""
        return 1 if self.preprocessing.is_8_bit_rgb else FORMAT_VERSION

    @property
    def image_size(self) -> Size:
        return self.preprocessing.size

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return self.preprocessing.channels, *self.image_size

    @property
    def is_published(self) -> bool:
        """Whether it is, or descends from, weights from elsewhere that need only a light touch. MAE's need more."""
        is_bare_encoder = self.is_plain_vit and not (self.classes or self.base_model or self.lineage)
        is_masked = self.pretraining or any(entry["stage"] in _MASKED for entry in self.lineage)
        if is_masked or is_bare_encoder or re.search(r"\b(mae|simmim)\b", self.base_model or ""):
            return False
        return self.base_model is not None or not self.lineage or self.lineage[0].get("from_weights", False)

    @property
    def is_dinov2(self) -> bool:
        return "dinov2" in self.architecture

    @property
    def is_plain_vit(self) -> bool:
        """A ViT as the original paper has it: no registers, layer scale or distillation token."""
        return bool(re.fullmatch(r"(vit|deit)_(tiny|small|base|large|huge)_patch\d+_\d+", self.architecture))

    @property
    def is_distilled(self) -> bool:
        return bool(re.fullmatch(r"deit_\w+_distilled_patch16_\d+", self.architecture))

    @property
    def takes_any_size(self) -> bool:
        """Whether it can train at smaller sizes than its own, with its positions resampled."""
        return self.is_plain_vit or self.is_distilled

    @property
    def is_swin(self) -> bool:
        return bool(re.match(r"swin_(tiny|small|base|large)_", self.architecture))

    @property
    def decoder_kind(self) -> str | None:
        return self.pretraining.get("decoder", {}).get("kind") if self.pretraining else None

    @property
    def args_without_pooling(self) -> dict[str, Any]:
        return {name: value for name, value in self.args.items() if name != "global_pool"}

    @property
    def timm_args(self) -> dict[str, Any]:
        default = timm.get_pretrained_cfg(self.architecture)
        args = self.args | ({"in_chans": self.preprocessing.channels} if self.preprocessing.channels != 3 else {})
        return args | {"img_size": list(self.image_size)} if default and default.fixed_input_size else args

    def label_aliases(self) -> dict[str, int]:
        """For ImageNet's classes: their synsets, and their short names where those are unambiguous."""
        if len(self.classes) != 1000 or not self.classes[0].startswith("tench"):
            return {}
        short = [name.partition(",")[0] for name in self.classes]
        aliases = {name: index for index, name in enumerate(short) if short.count(name) == 1}
        return aliases | {synset: index for index, synset in enumerate(ImageNetInfo().label_names())}


@dataclass(frozen=True)
class Model:
    """A timm network with its spec. After masked pretraining it also has the decoder's weights."""

    spec: ModelSpec
    network: Any
    decoder: dict[str, Tensor] = field(default_factory=dict)
    # Checksums of the images whose labels it has learnt from, also through its starting weights or a teacher.
    trained_on: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    # The `logits` and `targets` behind its stated score, with the `checksums` of their images.
    held_out: dict[str, Tensor] = field(default_factory=dict)

    @property
    def backbone_trained_on(self) -> np.ndarray:
        """A probe takes no steps, so only its head has seen the labels."""
        taught = (entry for entry in self.spec.lineage if entry["stage"] not in _MASKED or "teacher" in entry)
        return self.trained_on if any(entry["steps"] for entry in taught) else self.trained_on[:0]

    @property
    def feature_width(self) -> int:
        """Of what a head reads."""
        return getattr(self.network, "head_hidden_size", self.network.num_features)

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.network.parameters())


def as_tuples(value: Any) -> Any:
    """JSON's lists, at any depth."""
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


def heads(network: Any) -> tuple[Any, ...]:
    """The classification layers: two in a distilled DeiT, and otherwise one."""
    found = network.get_classifier()
    return found if isinstance(found, tuple) else (found,)


def unnamed_classes(count: int) -> tuple[str, ...]:
    """For published weights that list no names. A thousand classes are ImageNet's, as in timm and transformers."""
    return tuple(ImageNetInfo().label_descriptions() if count == 1000 else map(str, range(count)))


def vit_architecture(width: int, depth: int, heads: int, patch: int, hidden: int) -> tuple[str, dict[str, Any]]:
    """The nearest timm name, and the arguments that make it exact."""
    name = f"vit_{VIT_SIZES.get(width, VIT_SIZES[768])[0]}_patch16_224"
    return name, {
        "embed_dim": width,
        "depth": depth,
        "num_heads": heads,
        "patch_size": patch,
        "mlp_ratio": hidden / width,
    }


def distilled_architecture(width: int) -> str:
    size = "tiny" if width <= 192 else "small" if width <= 384 else "base"
    return f"deit_{size}_distilled_patch16_224"


def vit_shape(vit: Any) -> tuple[int, int, int, int, int]:
    """The arguments of `vit_architecture` for a built ViT."""
    block = vit.blocks[0]
    return (
        vit.embed_dim,
        len(vit.blocks),
        block.attn.num_heads,
        vit.patch_embed.patch_size[0],
        block.mlp.fc1.out_features,
    )


def require_architecture(name: str) -> None:
    if not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_models(), 3)
        hint = f" Did you mean {abridged(close)}?" if close else ""
        raise MaekitError(f"timm has no architecture {name!r}.{hint}")


def build(spec: ModelSpec, **training_args: Any) -> Any:
    """A network with fresh weights. `training_args` are timm arguments that do not travel with the model."""
    require_architecture(spec.architecture)
    try:
        network = timm.create_model(spec.architecture, num_classes=len(spec.classes), **spec.timm_args | training_args)
    except (TypeError, AssertionError, ValueError, ZeroDivisionError) as error:
        raise MaekitError(f"{spec.architecture} cannot be built with {spec.timm_args}: {first_line(error)}") from None
    embedding = getattr(network, "patch_embed", None)
    if getattr(embedding, "grid_size", None) and (patch := getattr(embedding, "patch_size", None)):
        require(
            spec.image_size[0] % patch[0] == 0 and spec.image_size[1] % patch[1] == 0,
            f"The patch size {patch[0]} does not divide the image size {spec.image_size[0]} x {spec.image_size[1]}. "
            "Change --image_size or --patch_size.",
        )
    return network


def load_strictly(module: nn.Module, weights: dict[str, Tensor], origin: str) -> None:
    wanted = module.state_dict()
    problems = {
        "lacks": [name for name in wanted if name not in weights],
        "has no place for": [name for name in weights if name not in wanted],
        "has another shape for": [n for n in wanted if n in weights and weights[n].shape != wanted[n].shape],
    }
    found = "; ".join(f"it {problem} {abridged(names, 3)}" for problem, names in problems.items() if names)
    require(not found, f"{origin} does not fit the model: {found}.")
    module.load_state_dict(weights)
