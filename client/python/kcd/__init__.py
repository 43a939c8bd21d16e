"""Compile GPU kernels with the kcd daemon, and call them on PyTorch, CuPy or DLPack tensors.

kernel = kcd.compile({
    "tensors": [{"name": "x", "dtype": "float32", "shape": [1024]}],
    "pointwise": {"code": "out = x * x", "outputs": ["out"]},
})
out = kernel(x=torch.randn(1024, device="cuda"))
"""

from ._bundles import load_artifacts, save_artifacts
from ._fuse import fuse
from ._kernel import Kernel, check, compile, compile_async, load
from ._library import Error

__all__ = [
    "Error",
    "Kernel",
    "check",
    "compile",
    "compile_async",
    "fuse",
    "load",
    "load_artifacts",
    "save_artifacts",
]
