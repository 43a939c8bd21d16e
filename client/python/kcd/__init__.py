"""Compile GPU kernels with the kcd daemon, and call them on PyTorch, CuPy or DLPack tensors.

kernel = kcd.compile({
    "tensors": [{"name": "x", "dtype": "float32", "shape": [1024]}],
    "pointwise": {"code": "out = x * x", "outputs": ["out"]},
})
out = kernel(x=torch.randn(1024, device="cuda"))
"""

import pkgutil

from ._bundles import load_artifacts, save_artifacts
from ._fuse import fuse
from ._kernel import Kernel, check, compile, compile_async, load
from ._library import Error
from ._programs import get_cmake_dir, get_include

# protoc writes the stubs of the schema as kcd/v1/, in a folder that this package would hide.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = [
    "Error",
    "Kernel",
    "check",
    "compile",
    "compile_async",
    "fuse",
    "get_cmake_dir",
    "get_include",
    "load",
    "load_artifacts",
    "save_artifacts",
]
