"""The time that tuning takes beside FlexAttention's max-autotune, and what it gains.

Each step is a process of its own. The first of each side starts with empty caches, and its clock
runs from after imports and CUDA's start-up to the gradients.
"""

import json
import logging
import os
import sys
from functools import partial

import torch
from torch.nn.attention import flex_attention as pytorch

from tests.bench.measure import race, require_close, timed
from tests.bench.solitary import one_at_a_time, own_caches, wait_for_turn

WORKLOADS = {"tuning-causal": (4, 16, 8192, 128)}


class Problem:
    def __init__(self, shape):
        options = {"device": "cuda", "dtype": torch.bfloat16}
        self.inputs = [torch.randn(shape, requires_grad=True, **options) for _ in range(3)]
        self.seed = torch.randn(shape, **options)
        self.mask = pytorch.create_block_mask(
            lambda b, h, q, kv: q >= kv, None, None, shape[2], shape[2], "cuda"
        )

    def forward(self, attention):
        return attention(*self.inputs, block_mask=self.mask)

    def backward(self, out, again=False):
        # A pass that Inductor compiled may refuse to keep its graph.
        return torch.autograd.grad(out, self.inputs, self.seed, retain_graph=again)

    def first(self, attention):
        """The milliseconds of both passes, if the last head of their results is right."""
        results, milliseconds = timed(lambda: [out := self.forward(attention), *self.backward(out)])
        q, k, v = leaves = [x[-1, -1].detach().float().requires_grad_() for x in self.inputs]
        exact = torch.nn.functional.scaled_dot_product_attention(
            q[None], k[None], v[None], is_causal=True
        )[0]
        expected = [exact, *torch.autograd.grad(exact, leaves, self.seed[-1, -1].float())]
        for actual, each in zip(results, expected, strict=True):
            require_close("attention", actual[-1, -1], each, 0.01)
        return milliseconds


class Messages(logging.Handler):
    def __init__(self):
        super().__init__()
        self.texts = []
        logging.getLogger("kcd.tuning").addHandler(self)
        logging.getLogger("kcd.tuning").setLevel(logging.INFO)

    def emit(self, record):
        self.texts.append(record.getMessage())


def inductor():
    import torch._inductor.compile_fx
    from torch._inductor.async_compile import AsyncCompile

    AsyncCompile.warm_pool()
    AsyncCompile.wait_pool_ready()
    mode = "max-autotune-no-cudagraphs"
    attention = torch.compile(pytorch.flex_attention, mode=mode, dynamic=False)
    return lambda problem: {"ms": problem.first(attention)}


def first_process():
    from kcd.torch import flex_attention

    messages = Messages()
    tuned = partial(flex_attention, kernel_options={"tune": True})
    return lambda problem: {"ms": problem.first(tuned), "log": messages.texts}


def second_process():
    """Also races the winners against the defaults, which it gets by turning tuning off."""
    from kcd.torch import flex_attention

    tune = first_process()

    def step(problem):
        figures = tune(problem)
        figures["log"] = [*figures["log"]]
        sides = {"kcd": partial(flex_attention, kernel_options={"tune": True})}
        outs = {"kcd": problem.forward(sides["kcd"])}
        os.environ["KCD_NO_TUNING"] = "1"
        problem.first(flex_attention)
        sides["default"], outs["default"] = flex_attention, problem.forward(flex_attention)
        passes = {
            "forward": {who: partial(problem.forward, each) for who, each in sides.items()},
            "backward": {who: partial(problem.backward, out, True) for who, out in outs.items()},
        }
        return figures | {name: race(each, rounds=8) for name, each in passes.items()}

    return step


def run(name, _tuned, report):
    with own_caches() as ours, own_caches() as theirs:
        jobs = [(ours, name, "first_process"), (ours, name, "second_process")]
        first, second, peer = one_at_a_time(
            "tests.bench.tuning", [*jobs, (theirs, name, "inductor")]
        )
    print("\n".join(first["log"]))
    timings = [text for text in first["log"] if " timed " in text]
    if len(timings) != 2:
        raise AssertionError("the first process did not tune both passes")
    if second["log"] != [text for text in first["log"] if text not in timings]:
        raise AssertionError(f"the second process did not just take the winners: {second['log']}")
    report.add_costs(name, {"kcd": first["ms"], "inductor": peer["ms"]}, "ms")
    report.add_costs(f"{name}-again", {"kcd": second["ms"]}, "ms")
    for which in ("forward", "backward"):
        report.add(f"{name}-{which}", second[which])


if __name__ == "__main__":
    torch.manual_seed(0)
    chosen = globals()[sys.argv[2]]()
    made = Problem(WORKLOADS[sys.argv[1]])
    torch.cuda.synchronize()
    wait_for_turn()
    print(json.dumps(chosen(made)))
