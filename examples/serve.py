"""Serves a small model with continuous batching over a paged cache, under one CUDA graph.

Each step has a budget of tokens. Requests that are decoding take one each, and prompts share the
rest, in pieces if need be. Every step replays the same graph, with new numbers in its tables.
"""

import random
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from kcd.torch import flash_attn_with_kvcache
from torch import Tensor, nn

VOCABULARY, WIDTH, HIDDEN, LAYERS, HEADS, KEY_HEADS, HEAD_DIM = 1000, 512, 2048, 4, 8, 2, 64
PAGE, PAGES, LONGEST, SLOTS, BUDGET = 16, 1024, 1024, 32, 256


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD_DIM)
        self.out = nn.Linear(HEADS * HEAD_DIM, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))

    def forward(self, x: Tensor, index: int, attend: Callable[..., Tensor]) -> Any:
        heads = self.qkv(torch.rms_norm(x, [WIDTH])).unflatten(1, (-1, HEAD_DIM))
        x = x + self.out(attend(index, *heads.split([HEADS, KEY_HEADS, KEY_HEADS], 1)).flatten(1))
        return x + self.mlp(torch.rms_norm(x, [WIDTH]))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Any:
        x = self.tokens(tokens) + self.places(positions)
        for index, layer in enumerate(self.layers):
            x = layer(x, index, attend)
        return self.head(torch.rms_norm(x, [WIDTH]))


@dataclass
class Request:
    tokens: list[int]
    # How many tokens it has when it is done, and how many of them the cache holds.
    length: int
    cached: int = 0
    pages: list[int] = field(default_factory=list)


class Server:
    def __init__(self, model: Model) -> None:
        self.free = list(range(PAGES))
        cache = model.head.weight.new_empty(LAYERS, 2, PAGES, PAGE, KEY_HEADS, HEAD_DIM)
        shapes = BUDGET, BUDGET, SLOTS + 1, SLOTS, SLOTS * LONGEST // PAGE
        self.inputs = [torch.zeros(shape, dtype=torch.int32, device="cuda") for shape in shapes]
        tokens, positions, starts, cached, pages = self.inputs

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Any:
            return flash_attn_with_kvcache(
                q, cache[layer, 0], cache[layer, 1], k, v, cache_seqlens=cached,
                block_table=pages.view(SLOTS, -1), cu_seqlens_q=starts, causal=True,
            )  # fmt: skip

        # The first call compiles the kernels. The graph needs the cache to stay alive.
        model(tokens, positions, attend)
        self.graph, self.cache = torch.cuda.CUDAGraph(), cache
        with torch.cuda.graph(self.graph):
            self.choices = model(tokens, positions, attend).argmax(1)

    def step(self, running: list[Request]) -> None:
        tokens, positions, counts, pages = (list[int]() for _ in range(4))
        running.sort(key=lambda request: len(request.tokens) - request.cached)
        for request in running:
            new = request.tokens[request.cached :][: BUDGET - len(tokens)]
            tokens += new
            positions += range(request.cached, request.cached + len(new))
            counts.append(len(new))
            pages += request.pages + [0] * (LONGEST // PAGE - len(request.pages))
        starts = [*accumulate(counts + [0] * (SLOTS - len(running)), initial=0)]
        tables = tokens, positions, starts, [request.cached for request in running], pages
        for tensor, numbers in zip(self.inputs, tables, strict=True):
            tensor.copy_(torch.tensor(numbers + [0] * (len(tensor) - len(numbers))))
        self.graph.replay()
        choices = self.choices.tolist()
        for request, count, end in zip(running, counts, starts[1:], strict=False):
            request.cached += count
            if request.cached == len(request.tokens):
                request.tokens.append(choices[end - 1])

    def serve(self, requests: list[Request]) -> None:
        waiting, running = deque(requests), list[Request]()
        while waiting or running:
            while waiting and len(running) < SLOTS and waiting[0].length <= len(self.free) * PAGE:
                running.append(request := waiting.popleft())
                request.pages = [self.free.pop() for _ in range(0, request.length, PAGE)]
            self.step(running)
            self.free += [
                x for each in running if len(each.tokens) == each.length for x in each.pages
            ]
            running = [each for each in running if len(each.tokens) < each.length]


def random_requests(count: int) -> list[Request]:
    prompts = [random.choices(range(VOCABULARY), k=random.randint(1, 700)) for _ in range(count)]
    return [Request(prompt, len(prompt) + random.randint(1, 200)) for prompt in prompts]


if __name__ == "__main__":
    with torch.no_grad():
        server, requests = Server(Model().cuda().bfloat16()), random_requests(200)
        wanted, start = sum(each.length - len(each.tokens) for each in requests), time.time()
        server.serve(requests)
    print(f"{len(requests)} requests, {wanted} new tokens, {time.time() - start:.2f} s")
