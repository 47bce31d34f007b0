"""Carrying weights into a network with another head, pooling, image size, window or number of channels."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import resize_rel_pos_bias_table
from timm.models import adapt_input_conv
from torch import Tensor, nn

from maekit.common.console import say
from maekit.common.errors import require
from maekit.data.images.geometry import Size
from maekit.data.images.preprocessing import Preprocessing
from maekit.models.convert.keys import Weights
from maekit.models.spec import Model, build, heads, load_strictly

_POOLING_NORMS = ("norm.", "fc_norm.")  # a ViT has one or the other, by its pooling
_NEW_HEAD_STD = 2e-5
_BIAS_TABLE = ".relative_position_bias_table"
_USUAL_SIDE = 224


def sensible_size(model: Model, name: str | None = None) -> Size:
    """Published encoders such as DINOv2 state the largest size that they have seen, which is many times slower."""
    spec, patch = model.spec, getattr(getattr(model.network, "patch_embed", None), "patch_size", None)
    is_published_vit = patch and hasattr(model.network, "pos_embed") and not spec.lineage and not spec.classes
    if not patch or not is_published_vit or min(spec.image_size) < 2 * _USUAL_SIDE:
        return spec.image_size
    side = round(_USUAL_SIDE / patch[0]) * patch[0]
    if name:
        say(f"{name} is run at {side} px, as its own {max(spec.image_size)} is far slower. See --image_size.")
    return side, side


def with_preprocessing(model: Model, preprocessing: Preprocessing) -> Model:
    """The model for another input. Its weights are adapted if that has another shape."""
    spec = replace(model.spec, preprocessing=preprocessing)
    if spec.input_shape == model.spec.input_shape:
        return replace(model, spec=spec)
    adapted = replace(model, spec=spec, network=build(spec).eval(), decoder={})
    transfer(model, adapted, "The model")
    return adapted


def as_classifier(model: Model, classes: tuple[str, ...], multi_label: bool, mean_pooled: bool = False) -> Model:
    """With a new head, which reads what the model's own would, or else the mean of the patch tokens."""
    spec, network = replace(model.spec, classes=classes, multi_label=multi_label, pretraining=None), model.network
    if mean_pooled:
        is_vit = isinstance(getattr(network, "fc_norm", None), nn.Identity) and not spec.is_distilled
        reads_mean = network.num_features == getattr(network, "head_hidden_size", None) and not hasattr(
            network, "fc_norm"
        )
        require(is_vit or reads_mean, f"timm's {spec.architecture} has no head for --pool mean. Use --pool model.")
        spec = replace(spec, args=spec.args | {"global_pool": "avg", "fc_norm": False}) if is_vit else spec
    classifier = Model(spec, build(spec).eval(), trained_on=model.trained_on)
    transfer(model, classifier, "The model", keep_head=False)
    return classifier


def transfer(source: Model, target: Model, origin: str, *, keep_head: bool = True) -> list[str]:
    """Fill the target's network, and say what is new or resized. Any other difference is an error."""
    weights, fresh = dict(source.network.state_dict()), target.network.state_dict()
    old_head = {name: weights.pop(name) for name in head_names(source.network)}
    notes = _carry_head(old_head, source, target, weights) if keep_head else []
    new = head_names(target.network) - weights.keys()
    for name in fresh:
        if name in new:  # near zero, so that its first gradients do not disturb the trained features
            fresh[name].normal_(std=_NEW_HEAD_STD)
    if hasattr(source.network, "fc_norm") and hasattr(target.network, "fc_norm"):
        new |= {name for name in fresh if name.startswith(_POOLING_NORMS) and name not in weights}
        weights = {name: t for name, t in weights.items() if name in fresh or not name.startswith(_POOLING_NORMS)}
    notes += _adapt_channels(source, target, weights, fresh)
    notes += _carry_tokens(source.network, target.network, weights)
    notes += _resize_bias_tables(source.network, target.network, weights)
    load_strictly(target.network, weights | {name: fresh[name] for name in new}, origin)
    return [f"new: {', '.join(sorted({name.rpartition('.')[0] for name in new})) or 'nothing'}", *notes]


def head_names(network: Any) -> set[str]:
    owned = {id(parameter) for head in heads(network) for parameter in head.parameters()}
    return {name for name, parameter in network.named_parameters() if id(parameter) in owned}


def _carry_head(old: Weights, source: Model, target: Model, weights: Weights) -> list[str]:
    """The head stays only for the same classes, in whatever order."""
    before, after = source.spec.classes, target.spec.classes
    if not before or sorted(before) != sorted(after):
        return []
    ids = {name: index for index, name in enumerate(before)}
    order = list(range(len(before))) if before == after else [ids[name] for name in after]
    for name in head_names(target.network):
        if (tensor := old.get(name, old.get(name.replace("head_dist", "head")))) is not None:
            weights[name] = tensor[order]
    return ["head kept, as the classes are the same"]


def _adapt_channels(source: Model, target: Model, weights: Weights, fresh: Weights) -> list[str]:
    """A grey picture gives the first layer the outputs that it gave before. Three channels repeat over more."""
    before, after = source.spec.preprocessing.channels, target.spec.preprocessing.channels
    if before == after:
        return []
    for name, weight in weights.items():
        if weight.ndim == 4 and name in fresh and (weight.shape[1], fresh[name].shape[1]) == (before, after):
            if before == 3 and after > 3:
                weights[name] = adapt_input_conv(after, weight)
            else:
                weights[name] = weight.sum(dim=1, keepdim=True).repeat(1, after, 1, 1) / after
    return [f"first layer adapted from {before} channel(s) to {after}"]


def _carry_tokens(source: Any, target: Any, weights: Weights) -> list[str]:
    if "pos_embed" not in weights or not hasattr(target, "pos_embed") or not hasattr(target.patch_embed, "grid_size"):
        return []
    notes, before, after = [], source.patch_embed.grid_size, target.patch_embed.grid_size
    if hasattr(target, "dist_token") and "dist_token" not in weights:
        weights["dist_token"] = weights["cls_token"]
        weights["pos_embed"] = torch.cat([weights["pos_embed"][:, :1], weights["pos_embed"]], dim=1)
        notes.append("distillation token copied from the class token")
    if before != after:
        weights["pos_embed"] = resample_positions(weights["pos_embed"], before, after)
        notes.append(f"positions resampled from {before[0]} x {before[1]} to {after[0]} x {after[1]}")
    return notes


def resample_positions(table: Tensor, before: Size, after: Size) -> Tensor:
    """Rows for prefix tokens stay as they are."""
    if before == after:
        return table
    prefix = table.shape[1] - before[0] * before[1]
    grid = table[:, prefix:].unflatten(1, before).permute(0, 3, 1, 2)
    resampled = F.interpolate(grid, after, mode="bicubic", antialias=True)
    return torch.cat([table[:, :prefix], resampled.flatten(2).transpose(1, 2)], dim=1)


def _resize_bias_tables(source: Any, target: Any, weights: Weights) -> list[str]:
    resized, modules = 0, dict(target.named_modules())
    for name in [name for name in weights if name.endswith(_BIAS_TABLE)]:
        owner = name.removesuffix(_BIAS_TABLE)
        if owner not in modules:
            continue
        before, after = (
            (2 * module.window_size[0] - 1, 2 * module.window_size[1] - 1)  # offsets between two tokens of a window
            for module in (source.get_submodule(owner), modules[owner])
        )
        if len(weights[name]) == before[0] * before[1]:
            weights[name] = resample_positions(weights[name][None], before, after)[0]
        else:  # BEiT's last rows are for the class token
            windows = modules[owner].window_size, source.get_submodule(owner).window_size
            shape = modules[owner].relative_position_bias_table.shape
            weights[name] = resize_rel_pos_bias_table(weights[name], windows[0], shape, windows[1])
        resized += before != after
    return [f"{resized} window bias tables resized"] if resized else []
