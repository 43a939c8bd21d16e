"""Runs pointwise and reduction code on copies of CPU tensors, and says what eager PyTorch gives."""

import json
import math
from functools import partial
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"

FLOATS = ["float16", "bfloat16", "float32", "float64"]
INTEGERS = ["uint8", "int8", "int16", "int32", "int64"]
DTYPES = ["bool", *INTEGERS, *FLOATS]
REDUCTIONS = "sum mean prod amax amin any all var std argmax argmin"


def example(name):
    return json.loads((EXAMPLES / f"{name}.json").read_text())


def described(tensors):
    return [
        {
            "name": name,
            "dtype": str(tensor.dtype),
            "shape": list(tensor.shape),
            "strides": list(tensor.stride()),
            "alignment": math.gcd(tensor.data_ptr(), 16),
        }
        for name, tensor in tensors.items()
    ]


def random_view(torch, rng, shape, dtype):
    order = list(range(len(shape)))
    if rng.random() < 0.5:
        rng.shuffle(order)
    strides, extent = [0] * len(shape), rng.choice([1, 1, 1, 2])
    for dim in reversed(order):
        strides[dim] = extent
        extent *= shape[dim] + rng.choice([0, 0, 0, 3])
    skip = rng.choice([0, 0, 1])
    return torch.randint(-50, 50, [extent + skip]).to(dtype).as_strided(shape, strides, skip)


def eager(torch, expression, dims=None, **tensors):
    """With `dims`, reductions keep them."""
    names = {**vars(torch), **vars(torch.nn.functional)}
    if dims is not None:
        shape = torch.broadcast_shapes(*(x.shape for x in tensors.values()))
        dims = sorted(dim % len(shape) for dim in dims) or list(range(len(shape)))
        ends = list(range(-len(dims), 0))
        kept = [1 if dim in dims else size for dim, size in enumerate(shape)]

        def over_rows(function, x, broadcast=False, **options):
            rows = x.expand(shape).movedim(dims, ends).flatten(ends[0])
            return function(rows, -1, **options).reshape(kept)

        for name in REDUCTIONS.split():
            names[name] = partial(over_rows, getattr(torch, name))
    return eval(expression, names | tensors)


class Runner:
    def __init__(self, kcd, device):
        self.kcd = kcd
        self.device = device

    def place(self, tensor):
        """A copy on the device, with the same strides and the same offset into its storage."""
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        storage = tensor.as_strided([count], [1], 0).to(self.device, copy=True)
        return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def load(self, request):
        return self.kcd.compile(request | ({"target": "host"} if self.device == "cpu" else {}))

    def compile(self, code, tensors, outputs=("out",), dims=None, keepdim=False, **rest):
        """A reduction if there are `dims`."""
        kernel = {"code": code, "outputs": list(outputs)}
        if dims is None:
            rest["pointwise"] = kernel
        else:
            rest["reduction"] = kernel | {"dims": list(dims), "keepdim": keepdim}
        return self.load({"tensors": described(tensors), **rest})

    def run(self, expressions, dims=None, keepdim=False, **tensors):
        """All of them in one kernel."""
        tensors = {name: self.place(tensor) for name, tensor in tensors.items()}
        code = "\n".join(f"out{i} = {expression}" for i, expression in enumerate(expressions))
        outputs = [f"out{i}" for i in range(len(expressions))]
        results = self.compile(code, tensors, outputs, dims, keepdim)(**tensors)
        self.kcd.check()
        return [result.cpu() for result in (results if len(outputs) > 1 else [results])]
