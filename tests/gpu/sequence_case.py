"""An attention problem whose sequences have lengths of their own.

Its reference is the same problem padded to a fixed batch, with a mask for the lengths. The kernels
get the rows laid out in another way, and NaN in all the memory between them.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import kcd
import torch

from tests.gpu.attention_case import Case, operands_of

QUERY_FORMS = ("packed", "filled", "packed and filled")
# Only the forward pass takes the last two.
KEY_FORMS = (*QUERY_FORMS, "entries", "paged")


def int32(numbers):
    return torch.tensor(numbers, dtype=torch.int32, device="cuda")


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


class Layout:
    """Where the rows of a padded tensor lie in one that a kernel takes."""

    def __init__(self, side, form, lengths, page=16):
        batch, longest = len(lengths), max(lengths, default=0)
        self.used = torch.arange(longest, device="cuda") < int32(lengths)[:, None]
        self.b, self.position = self.used.nonzero().unbind(1)
        self.tables = {} if form == "packed" else {f"{side}_lengths": int32(lengths)}
        if form.startswith("packed"):
            gap = 0 if form == "packed" else 5
            starts = int32([*accumulate((each + gap for each in lengths), initial=3)])
            self.tables[f"{side}_starts"] = starts
            self.shape = 1, starts[-1].item() + 2
            self.entry, self.row = torch.zeros_like(self.b), starts[self.b] + self.position
        elif form == "paged":
            columns = -(-longest // page) + 1
            self.shape = batch * columns + 1, page
            table = torch.randperm(self.shape[0], device="cuda")[:-1].view(batch, columns).int()
            unused = torch.arange(columns, device="cuda") * page >= int32(lengths)[:, None]
            self.tables["page_table"] = table.masked_fill(unused, -(10**9))
            self.entry, self.row = table[self.b, self.position // page], self.position % page
        else:
            self.shape, self.entry, self.row = (batch, longest + 2), self.b, self.position
            if form == "entries":
                self.shape = batch + 2, longest + 2
                self.tables["key_entries"] = torch.randperm(batch + 2, device="cuda")[2:].int()
                self.entry = self.tables["key_entries"][self.b]

    def empty(self, like, columns=None):
        """Full of NaN, with the heads inside the rows."""
        rest = like.shape[3:] if columns is None else (columns,)
        full = torch.full((*self.shape, like.shape[1], *rest), math.nan, device="cuda")
        return full.to(like.dtype).transpose(1, 2)

    def scatter(self, padded, chosen=slice(None)):
        tensor = self.empty(padded)
        rows = padded.float()[self.b[chosen], :, self.position[chosen]]
        wide = tensor.float()
        wide[self.entry[chosen], :, self.row[chosen]] = rows
        return tensor.copy_(wide)

    def gather(self, tensor, filler):
        """Checks that all other rows hold `filler`, and pads with it."""
        shape = len(self.used), tensor.shape[1], self.used.shape[1], *tensor.shape[3:]
        padded = tensor.new_full(shape, filler)
        padded[self.b, :, self.position] = tensor[self.entry, :, self.row]
        rest = tensor.clone()
        rest[self.entry, :, self.row] = filler
        assert (rest == filler).all(), "a row outside the sequences is not filled"
        return padded


@dataclass
class SequenceCase:
    padded: Case
    queries: list
    keys: list
    query_form: str = "packed"
    key_form: str = "packed"
    page: int = 16
    # Whether each sequence's last keys, one for each query, are appended by the launch.
    appends: bool = False
    bounded: bool = True
    # More fields of the request.
    more: dict = field(default_factory=dict)

    @classmethod
    def random(cls, queries, keys, *args, **rest):
        """The mods may read `shift`, which is each sequence's keys less its queries."""
        own = {name: rest.pop(name) for name in [*rest] if name in cls.__annotations__}
        if "shift" in rest.get("mask_mod", "") + rest.get("score_mod", ""):
            rest["captured"] = rest.get("captured", {}) | {"shift": int32(keys) - int32(queries)}
        padded = Case.random(max(queries), max(keys), *args, batch=len(queries), **rest)
        return cls(padded, queries, keys, **own)

    def __post_init__(self):
        self.of_queries = Layout("query", self.query_form, self.queries)
        self.of_keys = Layout("key", self.key_form, self.keys, self.page)

    @property
    def caches(self):
        return ["key"] if "value_columns" in self.padded.options else ["key", "value"]

    @cached_property
    def arguments(self):
        padded, keys = self.padded, self.of_keys
        found = {"query": self.of_queries.scatter(padded.query)} | padded.captured
        found |= self.of_queries.tables | keys.tables
        if self.bounded:
            found |= {"max_queries": max(self.queries), "max_keys": max(self.keys)}
        cached = int32(self.keys) - int32(self.queries) * self.appends
        for name in self.caches:
            tensor = getattr(padded, name)
            found[name] = keys.scatter(tensor, keys.position < cached[keys.b])
            if self.appends:
                found[f"new_{name}"] = self._new_rows(name, tensor, cached)
        return found | ({"key_lengths": cached} if self.appends else {})

    def _new_rows(self, name, tensor, cached):
        rows = torch.arange(max(self.queries), device="cuda") + cached[:, None]
        rows = rows.clamp(max=tensor.shape[2] - 1)[:, None, :, None]
        new = tensor.float().take_along_dim(rows, 2)
        if scale := self.padded.options.get(f"{name}_scale"):
            new = new * self.padded.captured[scale][..., None, None]
        return self.of_queries.scatter(new.to(self.padded.dtype))

    def request(self, **options):
        own = set(self.arguments) - set(self.padded.arguments)
        attention = self.padded.request(**options)["attention"]
        attention["sequences"] = {name: name for name in own}
        return operands_of(self.arguments) | {"attention": attention} | self.more

    @cached_property
    def reference(self):
        within = "(q_idx < all_queries[b]) & (kv_idx < all_keys[b])"
        lengths = {"all_queries": int32(self.queries), "all_keys": int32(self.keys)}
        return replace(
            self.padded,
            mask_mod=f"({self.padded.mask_mod or 'True'}) & {within}",
            captured=self.padded.captured | lengths,
            rows=self.of_queries.used,
        )

    def forward(self):
        """Gives out, lse and max_scores, as the kernel lays them out."""
        query, layout = self.padded.query, self.of_queries
        outputs = {
            "out": layout.empty(query.to(self.padded.dtype), self.padded.value.shape[3]),
            "lse": layout.empty(query[..., 0].float()),
            "max_scores": layout.empty(query[..., 0].float()),
        }
        kernel = kcd.compile(self.request(return_max_scores=True))
        return kernel(**self.arguments, **outputs)[-3:]

    def check_forward(self, results=None):
        results = results or self.forward()
        kcd.check()
        self.reference.check_forward([*map(self.of_queries.gather, results, (0, *[-math.inf] * 2))])
        for name in self.caches if self.appends else ():
            whole = self.of_keys.scatter(getattr(self.padded, name))
            assert torch.equal(bits(self.arguments[name]), bits(whole)), name
        return results

    def check(self):
        """Checks both passes, and gives the gradients as the kernel lays them out."""
        out, lse, _ = self.check_forward()
        queries, keys = self.of_queries, self.of_keys
        seeds = [torch.randn_like(queries.gather(*each)) for each in ((out, 0), (lse, -math.inf))]
        kernel = kcd.compile(self.request(backward=True, captured_gradients=self.padded.learned))
        outputs = {
            f"grad_{name}": torch.full_like(self.arguments[name], math.nan)
            for name in ("query", "key", "value")
        }
        given = dict(zip(("grad_out", "grad_lse"), map(queries.scatter, seeds), strict=True))
        found = kernel(**self.arguments, **outputs, **given, out=out, lse=lse)
        kcd.check()
        padded = [side.gather(x, 0) for side, x in zip((queries, keys, keys), found, strict=False)]
        self.reference.check_backward([*padded, *found[3:]], seeds)
        return found


def in_float8(problem, scaled=True):
    """The same Case with a float8 cache. Its scales are powers of two if `scaled` is "exactly"."""
    problem.key, problem.value = (
        (x * 20 if scaled else x).to(torch.float8_e4m3fn) for x in (problem.key, problem.value)
    )
    for name, shape in {"key_scale": problem.key.shape[:2], "value_scale": (1, 1)}.items():
        scale = (0.5 + torch.rand(shape, device="cuda")) / 20
        if scaled:
            problem.options = problem.options | {name: name}
            problem.captured = problem.captured | {
                name: scale.log2().round().exp2() if scaled == "exactly" else scale
            }
    return problem
