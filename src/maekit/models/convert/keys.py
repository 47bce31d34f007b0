"""Tensor names in transformers and in timm. Import and export both read this one table."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor

Weights = dict[str, Tensor]

# How a config of theirs names the arguments of `vit_architecture`.
VIT_SHAPE = ("hidden_size", "num_hidden_layers", "num_attention_heads", "patch_size", "intermediate_size")

_BLOCK = (
    ("norm1", "layernorm_before"),
    ("attn.q", "attention.attention.query"),
    ("attn.k", "attention.attention.key"),
    ("attn.v", "attention.attention.value"),
    ("attn.relative_position_bias_table", "attention.attention.relative_position_bias_table"),
    ("attn.proj", "attention.output.dense"),
    ("norm2", "layernorm_after"),
    ("mlp.fc1", "intermediate.dense"),
    ("mlp.fc2", "output.dense"),
    ("ls1.gamma", "layer_scale1.lambda1"),
    ("ls2.gamma", "layer_scale2.lambda1"),
)
_STACKS = (
    ("blocks.#", "encoder.layer.#"),
    ("layers.#.blocks.#", "encoder.layers.#.blocks.#"),
    ("decoder.blocks.#", "decoder.decoder_layers.#"),
)
# Ours, then the layout of the files on the Hub without the model's prefix. `#` is a number.
_TABLE = (
    ("cls_token", "embeddings.cls_token"),
    ("dist_token", "embeddings.distillation_token"),
    ("pos_embed", "embeddings.position_embeddings"),
    ("patch_embed.proj", "embeddings.patch_embeddings.projection"),
    ("patch_embed.norm", "embeddings.norm"),
    ("layers.#.downsample", "encoder.layers.#.downsample"),
    ("norm", "layernorm"),
    ("head", "classifier"),
    ("head_dist", "distillation_classifier"),
    ("decoder.embed", "decoder.decoder_embed"),
    ("decoder.mask_token", "decoder.mask_token"),
    ("decoder.pos_embed", "decoder.decoder_pos_embed"),
    ("decoder.norm", "decoder.decoder_norm"),
    ("decoder.pred", "decoder.decoder_pred"),
    *((f"{ours}.{part}", f"{theirs}.{their_part}") for ours, theirs in _STACKS for part, their_part in _BLOCK),
)
# The other layouts that transformers has used, brought to the Hub's.
_SPELLINGS = (
    (r"^(vit|deit|dinov2|swin)\.", ""),
    (r"^layers\.", "encoder.layer."),
    (r"decoder_encoder\.layer\.", "decoder_layers."),
    (r"attention\.(self|relative_position_bias)\.", "attention.attention."),
    (r"\.q_proj\.", ".attention.query."),
    (r"\.k_proj\.", ".attention.key."),
    (r"\.v_proj\.", ".attention.value."),
    (r"\.o_proj\.", ".output.dense."),
    (r"\.mlp\.fc1\.", ".intermediate.dense."),
    (r"\.mlp\.fc2\.", ".output.dense."),
    (r"(?<=\d)\.norm1\.", ".layernorm_before."),
    (r"(?<=\d)\.norm2\.", ".layernorm_after."),
    (r"^cls_classifier\.", "classifier."),
)
_NOT_WEIGHTS = re.compile(
    r"^pooler\.|relative_position_index$|^embeddings\.mask_token$"
)  # unused by any output of ours


def _rename(name: str, pairs: Iterable[tuple[str, str]]) -> str:
    """A name outside the table stays as it is, for the strict load to report."""
    for old, new in pairs:
        if match := re.match(re.escape(old).replace(r"\#", r"(\d+)") + r"(?=\.|$)", name):
            return new.replace("#", "{}").format(*match.groups()) + name[match.end() :]
    return name


def from_transformers(weights: Weights, *, swin: bool = False) -> Weights:
    """The decoder's tensors, if any, come back under `decoder.`."""
    renamed = {}
    for name, tensor in weights.items():
        for pattern, spelling in _SPELLINGS:
            name = re.sub(pattern, spelling, name)
        if _NOT_WEIGHTS.search(name):
            continue
        name = _rename(name, ((theirs, ours) for ours, theirs in _TABLE))
        if swin:  # timm merges patches at the start of the next stage
            name = re.sub(r"(\d+)(?=\.downsample)", lambda stage: str(int(stage[0]) + 1), name)
            name = re.sub(r"^head\.", "head.fc.", name)
        renamed[name] = tensor
    for query in [name for name in renamed if ".attn.q." in name and not name.startswith("decoder.")]:
        parts = [query.replace(".q.", f".{letter}.") for letter in "qkv"]
        if all(part in renamed for part in parts):
            renamed[query.replace(".q.", ".qkv.")] = torch.cat([renamed.pop(part) for part in parts])
    return renamed


def to_transformers(weights: Weights, prefix: str) -> Weights:
    """A ViT's tensors in the Hub's layout, with `prefix` before the encoder's."""
    renamed = {_rename(name, _TABLE): tensor for name, tensor in split_qkv(weights).items()}
    return {name if name.startswith("decoder.") else prefix + name: tensor for name, tensor in renamed.items()}


def split_qkv(weights: Weights) -> Weights:
    split = {name: tensor for name, tensor in weights.items() if ".qkv." not in name}
    for name in weights.keys() - split.keys():
        for letter, part in zip("qkv", weights[name].chunk(3), strict=True):
            split[name.replace(".qkv.", f".{letter}.")] = part.clone()
    return split


def under(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}
