import sys

from tests.bundle.model import check_runs_from_its_bundle, run


def test_a_model_with_flex_attention_trains_from_its_bundle_alone(kcd, short_dir):
    contents = check_runs_from_its_bundle("cuda", short_dir)
    for kind in ("attention with", "attention's backward pass", "the program"):
        assert kind in contents


def serve_a_step(folder, saves):
    import kcd.torch
    import torch

    torch.manual_seed(0)
    q, k, v = torch.randn(3, 50, 2, 64, device="cuda", dtype=torch.bfloat16)
    caches = torch.randn(2, 8, 16, 2, 64, device="cuda", dtype=torch.bfloat16)
    starts, cached, pages = (
        torch.tensor(x, dtype=torch.int32, device="cuda")
        for x in ([0, 49, 50], [3, 40], [[0, 2, 4, 6], [7, 5, 3, 1]])
    )
    if not saves:
        kcd.load_artifacts(f"{folder}/step.kcdb", only=True)
    out = kcd.torch.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=cached, block_table=pages, causal=True,
        cu_seqlens_q=starts, max_seqlen_q=49,
    )  # fmt: skip
    if saves:
        kcd.save_artifacts(f"{folder}/step.kcdb")
        torch.save(out, f"{folder}/out.pt")
    assert torch.equal(out, torch.load(f"{folder}/out.pt"))


def test_a_step_over_a_paged_cache_runs_from_its_bundle_alone(kcd, short_dir):
    code = f"from tests.gpu.test_bundle import serve_a_step; serve_a_step('{short_dir}', {{}})"
    run(short_dir, sys.executable, "-c", code.format(True))
    absent = {"KCD_ADDRESS": f"unix:{short_dir}/absent.sock", "KCD_NVRTC": f"{short_dir}/absent.so"}
    run(short_dir, sys.executable, "-c", code.format(False), **absent)
