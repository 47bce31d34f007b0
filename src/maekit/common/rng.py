"""Random numbers that are a pure function of each sample's seed, so they are the same on any device or process."""

import zlib

import torch
from torch import Tensor

# SplitMix64 (Steele et al., 2014), with its constants as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def purpose(name: str) -> int:
    """A number that keeps one use of a seed independent of the others."""
    return zlib.crc32(name.encode()) << 30


def uniform(seeds: Tensor, count: int, use: int) -> Tensor:
    """(B,) int64 seeds to (B, count) floats in [0, 1), on the seeds' device."""
    state = seeds[:, None] + (torch.arange(1, count + 1, device=seeds.device) + use) * _INCREMENT
    for shift, multiplier in _ROUNDS:
        state = (state ^ ((state >> shift) & (2 ** (64 - shift) - 1))) * multiplier
    return ((state >> 40) & (2**24 - 1)).float() / 2**24


def normal(draws: Tensor) -> Tensor:
    """Uniform draws to standard normal ones."""
    return torch.special.ndtri(draws.clamp_min(2**-24))
