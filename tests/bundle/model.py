"""A transformer block that trains in one process, and then from that one's bundle in another."""

import os
import subprocess
import sys

from tests.support import manual
from tests.support.daemon import BUILD_DIR, SOURCE_DIR


def _train(device, compile_block):
    """The outputs and gradients of a step at each of three lengths."""
    import torch
    from torch.nn import functional
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    layers = [torch.nn.LayerNorm(128), torch.nn.Linear(128, 384), torch.nn.Linear(128, 128)]
    norm, qkv, project = model = torch.nn.ModuleList(layers).to(device, dtype)

    def softcap(score, b, h, q_idx, kv_idx):
        return 20 * torch.tanh(score / 20)

    def block(x, mask):
        q, k, v = qkv(norm(x)).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        if mask is None:
            mixed = softcap(q @ k.mT / 8, *[None] * 4).softmax(-1) @ v
        else:
            mixed = flex_attention(q, k, v, softcap, mask)
        return x + functional.gelu(project(mixed.transpose(1, 2).flatten(2)))

    block = compile_block(block)
    results = []
    for length in (256, 200, 384) if device == "cuda" else (24, 17, 40):
        x = torch.randn(2, length, 128, device=device, dtype=dtype, requires_grad=True)
        mask = None
        if device == "cuda":
            mask = create_block_mask(lambda b, h, q, kv: q >= kv, None, None, length, length)
        out = block(x, mask)
        results += [out.detach(), *torch.autograd.grad(out, [x, *model.parameters()], out.cos())]
    return results


def _compiled(block):
    import torch

    from tests.support.backend import register

    register()
    return torch.compile(block, backend="kcd", fullgraph=True)


def _assert_near(actual, expected, share):
    for mine, theirs in zip(actual, expected, strict=True):
        assert (mine - theirs).float().norm() <= share * theirs.float().norm()


def _names_of_manual(device):
    import kcd
    import torch

    from tests.support.backend import register

    register()
    example = torch.ones(8, device=device, requires_grad=True)
    return {"kcd": kcd, "torch": torch, "model": lambda x: x.tanh() * 2, "example": example}


def save(device):
    import torch

    results = _train(device, _compiled)
    _assert_near(results, _train(device, lambda block: block), 0.03 if device == "cuda" else 1e-5)
    torch.save(results, "results.pt")
    exec(manual.example("tuning-and-bundles.md", "save_artifacts"), _names_of_manual(device))


def load(device):
    import pytest
    import torch

    exec(
        manual.example("tuning-and-bundles.md", "load_artifacts"), names := _names_of_manual(device)
    )
    torch.testing.assert_close(names["model"](names["example"]), names["example"].tanh() * 2)
    results, saved = _train(device, _compiled), torch.load("results.pt")
    # On a GPU, grad_query is summed in no fixed order.
    _assert_near(results, saved, 0.005 if device == "cuda" else 0)
    assert torch.equal(results[0], saved[0])
    with pytest.raises(Exception, match=r"(?s)the program .*is not in the bundle .*model.kcdb"):
        _compiled(lambda x: x.sin() + 1)(torch.ones(8, device=device))


def run(folder, *command, **variables):
    paths = [SOURCE_DIR / "client/python", SOURCE_DIR, os.environ.get("PYTHONPATH", "")]
    env = os.environ | {"PYTHONPATH": ":".join(map(str, paths))} | variables
    ended = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "PyTorch runs it" not in ended.stderr
    return ended.stdout


def check_runs_from_its_bundle(device, folder):
    """Gives what `kcdctl inspect` says of the bundle. The caller provides the first a daemon."""
    code = f"from tests.bundle import model; model.{{}}({device!r})"
    run(folder, sys.executable, "-c", code.format("save"))
    absent = {"KCD_ADDRESS": f"unix:{folder}/absent.sock", "KCD_NVRTC": f"{folder}/absent.so"}
    run(folder, sys.executable, "-c", code.format("load"), KCD_TRUST_HOST_CODE="1", **absent)
    return run(folder, BUILD_DIR / "bin/kcdctl", "inspect", "model.kcdb")
