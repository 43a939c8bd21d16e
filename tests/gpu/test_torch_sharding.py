"""Attention on DTensors, in real processes. The checks themselves are in sharded_ranks.py."""

import json

from tests.gpu.torch_support import run_python


def test_four_ranks_give_the_results_and_gradients_of_one_device(package, tmp_path):
    run_python("-m", "tests.gpu.sharded_ranks", tmp_path, GLOO_SOCKET_IFNAME="lo")
    for rank in range(4):
        checks = json.loads((tmp_path / f"{rank}.json").read_text())
        failures = [f"{name}, on rank {rank}:\n{text}" for name, text in checks.items() if text]
        assert checks and not failures, "\n".join(failures)
