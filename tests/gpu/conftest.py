"""Tests that need a GPU take the fixtures `torch` and `kcd`, and are skipped without one."""

import ctypes
import sys

import pytest

from tests.gpu.fused_case import Runner


def has_gpu():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


@pytest.fixture(scope="session")
def torch():
    if not has_gpu():
        pytest.skip("there is no GPU")
    import torch

    return torch


@pytest.fixture(scope="session")
def kcd(torch, package):
    return package


@pytest.fixture(autouse=True)
def give_memory_back():
    """Tests run in many processes at once, and a few of them need gigabytes."""
    yield
    if (torch := sys.modules.get("torch")) and torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


@pytest.fixture
def support(torch, kcd):
    from tests.gpu import attention_case

    torch.manual_seed(0)
    return attention_case


@pytest.fixture
def case(support):
    return support.Case.random


@pytest.fixture
def runner(kcd):
    return Runner(kcd, "cuda")
