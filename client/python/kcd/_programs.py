"""What pip installs beside the modules: the programs, the headers and the schema.

The programs stay in the package, where libkcd finds them.
"""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from ._library import Error

_PACKAGE = Path(__file__).parent


def _installed(folder: str) -> str:
    if not (_PACKAGE / folder).is_dir():
        raise Error(
            f"{_PACKAGE} has no {folder}, since pip did not install it; pip install kcd's wheel",
            "NOT_FOUND",
        )
    return str(_PACKAGE / folder)


def get_include() -> str:
    """The folder to give a compiler for <kcd/kcd.hpp>, and protoc for kcd/v1/service.proto."""
    return _installed("include")


def get_cmake_dir() -> str:
    """The value of `kcd_DIR` with which CMake's find_package(kcd) finds this package's library."""
    return _installed("lib/cmake/kcd")


def _become(name: str) -> NoReturn:
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = str(_PACKAGE / "bin" / name)
    os.execv(program, [program, *sys.argv[1:]])


def kcd() -> NoReturn:
    _become("kcd")


def kcdctl() -> NoReturn:
    _become("kcdctl")
