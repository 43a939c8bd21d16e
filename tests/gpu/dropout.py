"""Attention's dropout, from the specification in kernels/attention/mainloop/dropout.cuh."""

import math

import torch

WORD, DOUBLE_WORD = 2**32 - 1, 2**64 - 1


def _stream(seed, b, h):
    z = (seed + 0x9E3779B97F4A7C15 * ((b << 32) + h + 1)) & DOUBLE_WORD
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & DOUBLE_WORD
    z = (z ^ z >> 27) * 0x94D049BB133111EB & DOUBLE_WORD
    z ^= z >> 31
    return z & WORD, z >> 32


def draws(seed, shape, device):
    """Each weight's number, from 0 to 65535, as int64 [B, H, L, S]."""
    batch, heads, queries, keys = shape
    streams = [_stream(seed, b, h) for b in range(batch) for h in range(heads)]
    streams = torch.tensor(streams, dtype=torch.int64, device=device)
    low, high = streams.view(batch, heads, 1, 1, 2).unbind(-1)
    q, kv = torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)
    x, y = low + (q & ~8) & WORD, high + (kv & ~8) & WORD
    for round_ in range(7):
        # It wraps, and still has the right 64 bits.
        product = 0xD256D193 * x
        x, y = (product >> 32 ^ y ^ round_ * 0x9E3779B9) & WORD, product & WORD
    return torch.where(q & 8 != 0, y, x) >> 2 * (kv & 8) & 0xFFFF


def factors(seed, probability, shape, device):
    """What the softmax's weights are multiplied by, as float64 [B, H, L, S]."""
    dropped = math.floor(probability * 2**16 + 0.5)
    return (draws(seed, shape, device) >= dropped).double() * (2**16 / max(2**16 - dropped, 1))
