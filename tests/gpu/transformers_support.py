"""Runs a model under attn_implementation="kcd" and under "eager", and compares the two."""

import contextlib
import itertools
from unittest import mock

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from tests.gpu import small_models
from tests.gpu.small_models import LENGTH
from tests.gpu.torch_support import DEVICE

# The bounds of the documents in a packed row.
BOUNDS = (0, 11, 16, LENGTH)


def pair(model_type, **changes):
    """The same small model under kcd and under eager."""
    import kcd.transformers  # noqa: F401

    config = small_models.small_config(model_type, **changes)
    return [small_models.build(config, name).to(DEVICE) for name in ("kcd", "eager")]


def tokens(rows=3, length=LENGTH):
    return torch.randint(16, small_models.VOCABULARY, (rows, length), device=DEVICE)


def padding(length=LENGTH):
    """True at the real tokens of a full row, one padded on the left and one on the right."""
    index = torch.arange(length, device=DEVICE)
    return torch.stack([index >= 0, index >= length // 3, index < length - length // 4])


def positions(rows=1):
    parts = [torch.arange(end - start) for start, end in itertools.pairwise(BOUNDS)]
    return torch.cat(parts).repeat(rows, 1).to(DEVICE)


def lengths():
    """FlashAttention's keywords for one packed row."""
    bounds = torch.tensor(BOUNDS, dtype=torch.int32, device=DEVICE)
    longest = int(bounds.diff().max())
    named = {"cu_seq_lens": bounds, "max_length": longest}
    return {f"{name}_{side}": value for name, value in named.items() for side in "qk"}


def results(model, inputs, real=None):
    """By name, the output at `real` tokens and each weight's gradient for a fixed loss on that."""
    torch.manual_seed(1)
    # cuDNN's recurrent layers have gradients only in training.
    recurs = any(isinstance(each, torch.nn.RNNBase) for each in model.modules())
    before = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = before and not recurs
    try:
        output = small_models.output_of(model(**inputs))
    finally:
        torch.backends.cudnn.enabled = before
    if real is not None and output.shape[:2] == real.shape:
        output = output[real]
    seed = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
    model.zero_grad()
    output.backward(seed.to(output))
    weights = model.named_parameters()
    # An expert that only padding is routed to has a gradient of zeros or none, by chance.
    gradients = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in weights}
    return {"output": output.detach()} | gradients


def assert_same(mine, eager, tolerance=1e-3):
    """By each tensor's norm. A gradient that cancels to nothing is held to the others' scale."""
    assert mine.keys() == eager.keys()
    norms = {name: each.float().norm().item() for name, each in eager.items()}
    least = max((n for name, n in norms.items() if name != "output"), default=0) / 100
    for name, norm in norms.items():
        error = (mine[name].float() - eager[name].float()).norm().item()
        allowed = tolerance * (norm if name == "output" else max(norm, least))
        assert error <= allowed, f"{name} is off by {error:.3g}, and its norm is {norm:.3g}"


@contextlib.contextmanager
def calls():
    """Lists the mask and the keywords of each call of kcd's attention function."""
    seen, real = [], AttentionInterface()["kcd"]

    def attention(module, query, key, value, attention_mask, **keywords):
        seen.append(keywords | {"attention_mask": attention_mask})
        return real(module, query, key, value, attention_mask, **keywords)

    AttentionInterface.register("kcd", attention)
    try:
        yield seen
    finally:
        AttentionInterface.register("kcd", real)


@contextlib.contextmanager
def eager_with_documents(in_masks):
    """Makes eager keep the documents of BOUNDS apart in each layer that is given cu_seq_lens.

    With `in_masks`, the model's masks have them too, for all else that it does with those.
    """
    document = (positions()[0] == 0).cumsum(0)
    apart = torch.where(document[:, None] == document, 0, -torch.inf)
    real = AttentionMaskInterface()["eager"]

    def make_mask(**keywords):
        mask = real(**keywords)
        return None if mask is None else (mask + apart).clamp(min=torch.finfo(mask.dtype).min)

    def get_interface(self, name, eager):
        def attention(module, query, key, value, attention_mask, **keywords):
            if keywords.get("cu_seq_lens_q") is not None:
                attention_mask = apart if attention_mask is None else attention_mask + apart
            return eager(module, query, key, value, attention_mask, **keywords)

        return attention

    AttentionMaskInterface.register("eager", make_mask if in_masks else real)
    try:
        with mock.patch.object(AttentionInterface, "get_interface", get_interface):
            yield
    finally:
        AttentionMaskInterface.register("eager", real)


def generated(model, prompt, cache, count=3, **options):
    """The logits of each step of greedy generation, in the form of `results`."""
    options = {"max_new_tokens": count, "min_new_tokens": count, "disable_compile": True} | options
    options |= {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    prompt = {name: each.long() for name, each in prompt.items()}
    logits = model.generate(**prompt, **options, cache_implementation=cache).logits
    return {"output": torch.stack(logits)}


@contextlib.contextmanager
def exact_floats():
    """cuDNN rounds float32 to TF32 by default, which would magnify the least difference."""
    convolutions = torch.backends.cudnn.conv
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before
