"""One attention problem: runs it through kcd, and holds it to a float64 reference.

The mods' text is valid Python, so the reference evaluates it with eager PyTorch.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import kcd
import torch

from tests.gpu import dropout

LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
FUNCTIONS = "tanh exp exp2 log sin sqrt abs where clamp sigmoid maximum minimum relu"


def describe(name, tensor):
    address = tensor.data_ptr()
    return {
        "name": name,
        "dtype": tensor.dtype,
        "shape": list(tensor.shape),
        "strides": list(tensor.stride()),
        "alignment": min(address & -address, 16) or 16,
    }


def operands_of(arguments):
    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    return {
        "tensors": [describe(name, x) for name, x in tensors.items()],
        "scalars": [
            {"name": name, "dtype": "int64" if isinstance(x, int) else "float32"}
            for name, x in arguments.items()
            if name not in tensors
        ],
    }


def random_tensor(shape, dtype, layout="plain"):
    """Whatever memory lies between its elements holds NaN."""
    b, h, n, d = shape
    room = {"offset": (b, h, n, d + 3), "sliced": (b, h, n + 5, d + 8), "stepped": (b, h, n, 2 * d)}
    order = {"transposed": (0, 2, 1, 3), "sequence_major": (2, 0, 1, 3), "columns": (0, 1, 3, 2)}
    storage = torch.empty_permuted(
        room.get(layout, shape), order.get(layout, (0, 1, 2, 3)), dtype=dtype, device="cuda"
    ).fill_(math.nan)
    first, step = {"offset": (1, 1), "stepped": (0, 2)}.get(layout, (0, 1))
    return storage[:, :, :n, first::step][..., :d].normal_()


def evaluate(text, shape, arguments):
    axes = [torch.arange(size, device="cuda") for size in shape]
    names = dict(
        zip(("b", "h", "q_idx", "kv_idx"), torch.meshgrid(*axes, indexing="ij"), strict=True)
    )
    names |= {name: getattr(torch, name) for name in FUNCTIONS.split()} | {"inf": math.inf}
    return torch.as_tensor(eval(text, names | arguments), device="cuda").expand(shape)


def lists_from(partial, full):
    """Block lists from two bool tensors: shuffled, with nonsense past each count."""
    lists = []
    for chosen in (partial, full):
        order = (chosen + torch.rand(chosen.shape, device="cuda") / 2).argsort(-1, descending=True)
        count = chosen.sum(-1)
        past = torch.arange(chosen.shape[-1], device="cuda") >= count[..., None]
        lists += [count.int(), order.masked_fill(past, 10**9).int()]
    return dict(zip(LISTS, lists, strict=True))


def largest(tensor):
    finite = tensor[tensor.isfinite()]
    return finite.abs().max().item() if finite.numel() else 0.0


def assert_as_accurate(name, actual, exact, plain, *, times=2, magnitude=0.0, dtype=None):
    """At most `times` the error of `plain`, plus one unit in the largest value's last place. That
    place is in `dtype`, which by default is the result's."""
    precision = torch.finfo(dtype or actual.dtype)
    assert actual.shape == exact.shape, name
    infinite = exact.isinf()
    assert torch.equal(actual[infinite].double(), exact[infinite]), f"{name}: infinities differ"
    assert actual[~infinite].isfinite().all(), f"{name}: not finite"
    magnitude = max(magnitude, largest(exact), precision.tiny)
    unit = precision.eps * 2 ** math.floor(math.log2(magnitude))
    error, plain_error = (largest(x.double() - exact) for x in (actual, plain))
    assert error <= times * plain_error + unit, (
        f"{name}: off by {error:.3g}; plain PyTorch by {plain_error:.3g}; one unit is {unit:.3g}"
    )


@dataclass
class Blocks:
    """The caller's block mask, as bool tensors [B or 1, H or 1, query blocks, key blocks]."""

    size: tuple
    partial: torch.Tensor
    full: torch.Tensor

    def apply(self, keep):
        def spread(blocks):
            rows = blocks.repeat_interleave(self.size[0], 2)[:, :, : keep.shape[2]]
            return rows.repeat_interleave(self.size[1], 3)[..., : keep.shape[3]]

        return spread(self.full) | (spread(self.partial) & keep)


@dataclass
class Case:
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    score_mod: str = ""
    mask_mod: str = ""
    captured: dict = field(default_factory=dict)
    blocks: Blocks | None = None
    # More fields of the Attention message.
    options: dict = field(default_factory=dict)
    # The captured tensors whose gradients are checked.
    learned: tuple = ()
    # For a score mod that PyTorch cannot evaluate at masked positions.
    reference_score_mod: str = ""
    # For a reference that is padded: which queries exist, as bool [B, L]. The others have no sink.
    rows: torch.Tensor | None = None

    @classmethod
    def random(cls, queries, keys, dim=64, dtype=torch.bfloat16, *, batch=2, heads=2, **rest):
        key_shape = (rest.pop("key_batch", batch), rest.pop("key_heads", heads), keys)
        layout = rest.pop("layout", "plain")
        return cls(
            random_tensor((batch, heads, queries, dim), dtype, layout),
            random_tensor((*key_shape, dim), dtype, layout),
            random_tensor((*key_shape, rest.pop("value_dim", dim)), dtype, layout),
            **rest,
        )

    def made_latent(self):
        """Takes its values from the first columns of its keys."""
        columns = self.value.shape[3]
        self.value, self.options = (
            self.key[..., :columns],
            self.options | {"value_columns": columns},
        )
        return self

    @property
    def dtype(self):
        """That of `out`."""
        return torch.bfloat16 if self.query.element_size() == 1 else self.query.dtype

    @property
    def sinks(self):
        """The name of the sinks among `captured`, or none."""
        return [self.options["sinks"]] if "sinks" in self.options else []

    @cached_property
    def arguments(self):
        inputs = {"query": self.query, "key": self.key, "value": self.value} | self.captured
        if "value_columns" in self.options:
            del inputs["value"]
        return inputs | (lists_from(self.blocks.partial, self.blocks.full) if self.blocks else {})

    def request(self, **options):
        attention = {"score_mod": self.score_mod, "mask_mod": self.mask_mod, "return_lse": True}
        if self.blocks:
            attention["block_mask"] = {"block_size": self.blocks.size}
        return operands_of(self.arguments) | {"attention": attention | self.options | options}

    def forward(self):
        """Gives out, lse and max_scores, written over NaN."""
        rows = self.query.shape[:3]
        outputs = {
            "out": self.query.new_full((*rows, self.value.shape[3]), math.nan, dtype=self.dtype),
            "lse": torch.full(rows, math.nan, device="cuda"),
            "max_scores": torch.full(rows, math.nan, device="cuda"),
        }
        results = kcd.compile(self.request(return_max_scores=True))(**self.arguments, **outputs)
        kcd.check()
        return results

    def backward(self, out, lse, grad_out, grad_lse):
        """With sinks, their gradient comes before those of the `learned` tensors."""
        kernel = kcd.compile(self.request(backward=True, captured_gradients=self.learned))
        outputs = {
            f"grad_{name}": torch.full_like(self.arguments[name], math.nan)
            for name in ("query", "key", "value")
        }
        results = kernel(
            **self.arguments, **outputs, out=out, lse=lse, grad_out=grad_out, grad_lse=grad_lse
        )
        kcd.check()
        return results

    def reference(self, dtype, gradients=None):
        """A plain implementation in `dtype`: forward, or with `gradients` backward."""
        wide = torch.promote_types(dtype, torch.float32)
        q, k, v = (x.to(dtype).clone().requires_grad_() for x in (self.query, self.key, self.value))
        captured = dict(self.captured)
        for name, x in captured.items():
            if isinstance(x, torch.Tensor) and x.is_floating_point():
                captured[name] = x.to(wide).clone().requires_grad_()
        k, v = (
            (x * captured[self.options[field]][..., None, None]).to(dtype)
            if field in self.options
            else x
            for x, field in ((k, "key_scale"), (v, "value_scale"))
        )
        group = q.shape[1] // k.shape[1]
        scale = self.options.get("scale", q.shape[3] ** -0.5)
        scores = (q @ k.repeat_interleave(group, 1).mT * scale).to(wide)
        shape = scores.shape
        keep = evaluate(self.mask_mod or "True", shape, self.captured)
        keep = self.blocks.apply(keep) if self.blocks else keep
        text = self.reference_score_mod or self.score_mod or "score"
        # So that a slope that is NaN at a masked position stays out of the gradients.
        scores = evaluate(text, shape, captured | {"score": scores.where(keep, 1)}).to(wide)
        scores = scores.masked_fill(~keep, -math.inf)
        sinks = [captured[name][:, None, None].expand(*shape[:3], 1) for name in self.sinks]
        if sinks and self.rows is not None:
            sinks[0] = sinks[0].where(self.rows[:, None, :, None], -math.inf)
        logits = torch.cat([scores, *sinks], -1) if sinks else scores
        dead = (logits == -math.inf).all(-1, keepdim=True)
        alive = logits.masked_fill(dead, 0)
        weights = alive.softmax(-1).masked_fill(dead, 0)[..., : shape[3]]
        if probability := self.options.get("dropout"):
            seed = self.captured["dropout_seed"].item()
            weights = weights * dropout.factors(seed, probability, shape, "cuda").to(wide)
        out = weights.to(dtype) @ v.repeat_interleave(group, 1)
        lse = alive.logsumexp(-1).masked_fill(dead[..., 0], -math.inf)
        if gradients is None:
            padded = torch.nn.functional.pad(scores, (0, 1), value=-math.inf)
            return out.detach(), lse.detach(), padded.amax(-1).detach()
        loss = (out * gradients[0].to(dtype)).sum()
        loss = loss + (lse.masked_fill(dead[..., 0], 0) * gradients[1]).sum()
        inputs = [q, k, v, *(captured[name] for name in (*self.sinks, *self.learned))]
        return torch.autograd.grad(loss, inputs, materialize_grads=True)

    def plain(self, gradients=None):
        before = torch.backends.cuda.matmul.allow_tf32
        torch.backends.cuda.matmul.allow_tf32 = self.options.get("allow_tf32", False)
        try:
            return self.reference(self.dtype, gradients)
        finally:
            torch.backends.cuda.matmul.allow_tf32 = before

    def check_forward(self, results=None):
        results = results or self.forward()
        references = zip(results, self.reference(torch.float64), self.plain(), strict=False)
        for name, each in zip(("out", "lse", "max_scores"), references, strict=False):
            assert_as_accurate(name, *each)
        return results

    def check(self, part=None, cut=lambda x: x):
        """Checks both passes, and gives the gradients. For a problem too large for the reference,
        `cut` takes an independent piece of each tensor, and `part` has that piece's mods."""
        part = replace(
            part or self, query=cut(self.query), key=cut(self.key), value=cut(self.value)
        )
        out, lse, _ = results = self.forward()
        part.check_forward([*map(cut, results)])
        seeds = torch.randn_like(out), torch.randn_like(lse)
        gradients = self.backward(out, lse, *seeds)
        part.check_backward([*map(cut, gradients)], [*map(cut, seeds)])
        return gradients

    def check_backward(self, gradients, seeds):
        exact, plain = self.reference(torch.float64, seeds), self.plain(seeds)
        # A gradient that cancels to 0 keeps the rounding of terms as large as the others'.
        magnitude = max(map(largest, exact[:3]))
        names = ("query", "key", "value", *self.sinks, *self.learned)
        for name, actual, *references in zip(names, gradients, exact, plain, strict=True):
            # That of a captured tensor is summed from terms with the inputs' precision.
            assert_as_accurate(
                f"grad_{name}",
                actual,
                *references,
                times=3,
                magnitude=magnitude,
                dtype=self.query.dtype,
            )
