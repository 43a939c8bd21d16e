"""Ordinary layers, each at the sizes of its named row, and with the sizes that a seed may draw."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional as F

# From the configurations of public models.
RANGES = {
    "tokens": (77, 512, 1576, 2048, 4096, 8192, 12608, 16384, 32768),
    "width": (320, 384, 768, 896, 1024, 1152, 1280, 2048, 2560, 3584, 4096, 5120, 7168, 8192),
    "inner": (1536, 3072, 4864, 8960, 11008, 13824, 14336, 18944),
    "classes": (1000, 21843, 30522, 32000, 32128, 50257, 128256, 151936, 256000),
    "batch": (1, 2, 3, 4, 8, 16, 32, 64, 128),
    "length": (49, 128, 197, 257, 512, 577, 729, 1024, 2048, 4096),
    "heads": (3, 6, 8, 12, 14, 16, 28, 32),
    "head": (32, 40, 64, 72, 80, 96, 128, 256),
    "channels": (32, 64, 96, 128, 192, 256, 320, 512, 640),
    "side": (7, 14, 28, 32, 56, 64, 112, 128),
    "window": (49, 64, 144, 197),
}
# These may be any number, where the others must stay multiples.
ANY_SIZE = ("tokens", "classes", "length", "side")


@dataclass
class Layer:
    function: Callable
    # Given a maker of tensors and the sizes by name, the function's arguments.
    inputs: Callable
    sizes: dict
    trains: bool = True
    # Work that stays in PyTorch, which a user of kcd.fuse does outside the fused function.
    before: Callable = lambda *args: args

    def whole(self, *args):
        return self.function(*self.before(*args))


LAYERS = {}


def layer(name, function, inputs, *, trains=True, before=Layer.before, **sizes):
    LAYERS[name] = Layer(function, inputs, sizes, trains, before)


def rotate_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rotate_pairs(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def swiglu(x):
    half = x.shape[1] // 2
    return F.silu(x[:, :half]) * x[:, half:]


def pad_and_roll(x):
    return F.pad(x, (0, 0, 0, 7, 0, 7)).roll((-3, -3), (1, 2)) * 2


def to_float8(x):
    groups = x.view(-1, 128).float()
    return (groups * (448 / groups.abs().amax(-1, keepdim=True))).to(torch.float8_e4m3fn)


def adam(*tensors):
    weights, gradients, means, squares = (tensors[at::4] for at in range(4))
    means = torch._foreach_lerp(means, gradients, 0.1)
    squares = torch._foreach_mul(squares, 0.999)
    squares = torch._foreach_addcmul(squares, gradients, gradients, 0.001)
    roots = torch._foreach_add(torch._foreach_sqrt(squares), 1e-8)
    return (*torch._foreach_addcdiv(weights, means, roots, -1e-3), *means, *squares)


def rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight)


def logits(t, tokens, classes):
    return t.learned(tokens, classes), t.ids(classes, tokens)


def rotary(share):
    def inputs(t, batch, length, heads, head):
        tables = (t.fixed(length, 1, head // share) for _ in range(2))
        return t.learned(batch, length, heads, head), *tables

    return inputs


def images(t, batch, channels, side, **layout):
    x = t.learned(batch, channels, side, side, **layout)
    return x, t.learned(channels), t.learned(channels)


def optimiser_state(t, width, layers):
    sizes = (width, 4 * width * width, width * width) * layers
    return [t.fixed(size, dtype=torch.float32) for size in sizes for _ in range(4)]


# fmt: off
layer("layernorm", lambda x, w, b: F.layer_norm(x, w.shape, w, b),
      lambda t, tokens, width: (t.learned(tokens, width), t.learned(width), t.learned(width)),
      tokens=32768, width=768)
layer("add-rmsnorm", lambda x, r, w: F.rms_norm(x + r, w.shape, w),
      lambda t, tokens, width: (*t.pair(tokens, width), t.learned(width)),
      tokens=16384, width=5120)
layer("qk-norm", rms_norm,
      lambda t, batch, length, heads, head: (
          t.learned(batch, length, heads, head), t.learned(head)),
      batch=4, length=4096, heads=32, head=128)
layer("cross-entropy", lambda x, y: F.cross_entropy(x.float(), y), logits,
      tokens=8192, classes=50257)
layer("smoothed-cross-entropy", lambda x, y: F.cross_entropy(x.float(), y, label_smoothing=0.1),
      logits, tokens=4096, classes=151936)
layer("linear-cross-entropy", lambda x, y: F.cross_entropy((x / 45).float(), y),
      lambda t, tokens, width, classes: (
          t.learned(tokens, width), t.learned(classes, width), t.ids(classes, tokens)),
      before=lambda x, w, y: (x @ w.T, y), tokens=8192, width=2048, classes=128256)
layer("swiglu", swiglu, lambda t, tokens, inner: [t.learned(tokens, 2 * inner)],
      tokens=8192, inner=11008)
layer("rope-halves", rotate_halves, rotary(1), batch=4, length=4096, heads=32, head=128)
layer("rope-pairs", rotate_pairs, rotary(2), batch=4, length=4096, heads=32, head=128)
layer("adaln", lambda x, scale, shift: F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift,
      lambda t, batch, length, width: (t.learned(batch, length, width), *t.pair(batch, 1, width)),
      batch=32, length=1024, width=1152)
layer("groupnorm-silu", lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)), images,
      batch=16, channels=320, side=64)
layer("batchnorm-relu",
      lambda x, w, b: F.relu(F.batch_norm(x, None, None, w.float(), b.float(), True)),
      lambda t, **sizes: images(t, **sizes, channels_last=True), batch=128, channels=256, side=56)
layer("dropout-add-layernorm", lambda x, r, w: F.layer_norm(x + r, w.shape, w),
      lambda t, tokens, width: (*t.pair(tokens, width), t.learned(width)),
      before=lambda x, r, w: (F.dropout(x, 1e-4), r, w), tokens=32768, width=1024)
layer("embedding-layernorm",
      lambda ids, table, places: F.layer_norm(F.embedding(ids, table) + places, table.shape[1:]),
      lambda t, batch, length, classes, width: (
          t.ids(classes, batch, length), t.learned(classes, width), t.learned(length, width)),
      batch=64, length=512, classes=30522, width=768)
layer("window-softmax", lambda x, bias: (x * 0.17 + bias).softmax(-1),
      lambda t, tokens, heads, window: (
          t.learned(tokens, heads, window, window), t.learned(heads, window, window)),
      tokens=2048, heads=6, window=49)
layer("log-prob", lambda x, y: x.float().log_softmax(-1).gather(-1, y),
      lambda t, tokens, classes: (t.learned(tokens, classes), t.ids(classes, tokens, 1)),
      tokens=4096, classes=32000)
layer("upsample-cat", lambda x, y: torch.cat([F.interpolate(x, scale_factor=2.0), y], 1).relu(),
      lambda t, batch, channels, side: (
          t.learned(batch, channels, side, side),
          t.learned(batch, channels // 2, 2 * side, 2 * side)),
      batch=16, channels=128, side=64)
layer("pad-roll", pad_and_roll,
      lambda t, batch, side, channels: [t.learned(batch, side, side, channels)],
      batch=64, side=56, channels=96)
layer("relu-maxpool", lambda x: F.max_pool2d(x.relu(), 3, 2, 1),
      lambda t, **sizes: images(t, **sizes, channels_last=True)[:1],
      batch=128, channels=64, side=112)
layer("mse", lambda x, y: F.mse_loss(x.float(), y.float()),
      lambda t, batch, side: t.pair(batch, 3, 4 * side, 4 * side), batch=64, side=128)
layer("pairwise-distance", lambda x, y: (x[:, None] - y).float().square().sum(-1).sqrt(),
      lambda t, length: t.pair(length, 3), length=4096)
layer("cumsum", lambda x: F.logsigmoid(x.float()).cumsum(-1).exp(),
      lambda t, tokens, length: [t.learned(tokens, length)], tokens=16384, length=2048)
layer("float8-groups", to_float8,
      lambda t, tokens, width: [t.normal(tokens, 128 * math.ceil(width / 128))],
      trains=False, tokens=16384, width=7168)
layer("foreach-adam", adam, lambda t, width: optimiser_state(t, width, 8), trains=False, width=768)
layer("small-rmsnorm", rms_norm, lambda t, batch, width: (t.normal(batch, width), t.normal(width)),
      trains=False, batch=8, width=4096)
layer("argmax", lambda x: (x / 0.7).argmax(-1),
      lambda t, batch, classes: [t.fixed(batch, classes, dtype=torch.float32)],
      trains=False, batch=1, classes=151936)
# fmt: on

# The steps of a drawn chain, on x [tokens, width], with r of that shape and w [width].
STEPS = {
    "bias": lambda x, r, w: x + w,
    "scale": lambda x, r, w: x * w,
    "residual": lambda x, r, w: x + r,
    "gate": lambda x, r, w: x * F.silu(r),
    "gelu": lambda x, r, w: F.gelu(x, approximate="tanh"),
    "relu2": lambda x, r, w: x.relu().square(),
    "softcap": lambda x, r, w: 30 * (x / 30).tanh(),
    "layernorm": lambda x, r, w: F.layer_norm(x, w.shape, w),
    "rmsnorm": lambda x, r, w: F.rms_norm(x, w.shape, w),
    "softmax": lambda x, r, w: x.softmax(-1) * x.shape[-1],
    "centre": lambda x, r, w: x - x.mean(0),
    "shift": lambda x, r, w: torch.lerp(x, F.pad(x, (0, 0, 1, -1)), w.sigmoid()),
    "halves": lambda x, r, w: torch.cat(x.chunk(2, -1)[::-1], -1),
}


def chain(names):
    def function(x, r, w):
        for name in names:
            x = STEPS[name](x, r, w)
        return x * w + r

    def inputs(t, tokens, width):
        return *t.pair(tokens, width), t.learned(width)

    return Layer(function, inputs, {"tokens": 0, "width": 0})
