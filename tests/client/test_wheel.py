"""The package as pip installs it, in a fresh virtual environment outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import grpc_tools
import nvidia
import pytest

from tests.client.user import finish
from tests.support import manual
from tests.support.daemon import BUILD_DIR, SOURCE_DIR, kernel

# The build under test is packed, and not made a second time.
BUILDING = os.environ | {"KCD_BUILD_DIR": str(BUILD_DIR), "KCD_PACK_AS_IS": "1"}
PROGRAM = f"""
import kcd, ssl, sys
assert kcd.__file__.startswith(sys.prefix)
assert kcd.compile({kernel()}).artifact.startswith(b"\\x89KCD")
print(open("/proc/self/maps").read())
"""
ANOTHER_PROTOBUF = f"""
import sys
sys.path.append({str(Path(grpc_tools.__path__[0]).parent)!r})
from grpc_tools import protoc
assert protoc.main(["", "-I{SOURCE_DIR}/proto", "-o/dev/null", "kcd/v1/service.proto"]) == 0
"""
PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(app CXX)
add_executable(app main.cc)
find_package(kcd 0.3 REQUIRED)
target_link_libraries(app PRIVATE kcd::kcd)
"""
CALLER = """
#include <iostream>
#include <kcd/kcd.hpp>

int main() {
  float x[2] = {1, 2}, out[2];
  kcd::Client()
      .Compile(R"json({"target": "host",
                       "tensors": [{"name": "x", "dtype": "float32", "shape": [2]}],
                       "program": {"code": "out = flip(x, 0) * 2", "outputs": ["out"]}})json")
      .Call({kcd::Tensor("x", "float32", x, {2}), kcd::Tensor("out", "float32", out, {2})});
  std::cout << out[0] << " " << out[1];
}
"""


def from_a_wheel(user):
    subprocess.run([SOURCE_DIR / "scripts/wheel", user.folder], env=BUILDING, check=True)
    (wheel,) = user.folder.glob("kcd-*-cp310-abi3-manylinux*.whl")
    return wheel


def from_a_git_url(user):
    """Of the files as they are, committed or not."""
    clone = user.folder / "clone"
    listing = ["git", "-C", SOURCE_DIR, "ls-files", "-z", "-co", "--exclude-standard"]
    for name in subprocess.check_output(listing, text=True).split("\0"):
        if (SOURCE_DIR / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(SOURCE_DIR / name, clone / name)
    git = ["git", "-C", clone, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for words in ("init", "add .", "commit -m all"):
        finish(user.start(*git, *words.split()))
    return f"git+file://{clone}"


def check_other_frontends(user, venv, daemon):
    """The manual's gRPC program, and a C++ one, with nothing of kcd's but what pip installed."""
    # It has grpcio and its tools, and comes after the new environment's own packages.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "tools.pth").write_text(str(Path(grpc_tools.__path__[0]).parent))
    commands = manual.example("clients.md", "grpc_tools.protoc")
    finish(user.start("bash", "-ec", f"source {venv}/bin/activate\n{commands}"))
    program = manual.example("clients.md", "CompileServiceStub")
    check = "import kcd; kcd.Kernel; print(artifact[1:4].decode())"
    text = f"address = {daemon.address!r}\n{program}\n{check}"
    assert finish(user.start(venv / "bin/python", "-c", text)).strip() == "KCD"

    (user.folder / "main.cc").write_text(CALLER)
    (user.folder / "CMakeLists.txt").write_text(PROJECT)
    config = finish(user.start(venv / "bin/python", "-c", "import kcd; print(kcd.get_cmake_dir())"))
    finish(user.start("cmake", "-S.", "-Bbuild", f"-Dkcd_DIR={config.strip()}"))
    finish(user.start("cmake", "--build", "build"))
    assert finish(user.start(user.folder / "build/app")) == "4 2"


@pytest.mark.parametrize("source", [from_a_wheel, from_a_git_url])
def test_an_installed_package_compiles_with_the_nvrtc_that_pytorch_brought(user, source, daemon):
    for name in ("KCD_LIBRARY", "KCD_NVRTC", "PYTHONPATH"):
        user.env.pop(name, None)
    venv = user.folder / "venv"
    finish(user.start(sys.executable, "-m", "venv", "--without-pip", venv))
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    subprocess.run([*pip, "install", "-q", source(user)], env=BUILDING, check=True)

    (points,) = venv.glob("lib/*/site-packages/kcd-*.dist-info/entry_points.txt")
    assert "[torch_dynamo_backends]\nkcd = " in points.read_text()

    nvrtc = next(Path(nvidia.__path__[0]).glob("*/lib/libnvrtc.so.*"))
    (packages,) = venv.glob("lib/*/site-packages")
    folder = packages / "nvidia/cu13/lib"
    folder.mkdir(parents=True)
    for library in (nvrtc, *nvrtc.parent.glob("libnvrtc-builtins.so.*")):
        shutil.copy(library, folder)

    finish(user.start(venv / "bin/python", "-c", PROGRAM + ANOTHER_PROTOBUF))
    maps = finish(user.start(venv / "bin/python", "-c", ANOTHER_PROTOBUF + PROGRAM))
    status = json.loads(finish(user.start(venv / "bin/kcdctl", "status", "--json")))
    assert status["compiles"] == 1
    assert str(folder) in Path(f"/proc/{status['workers'][0]['pid']}/maps").read_text()
    check_other_frontends(user, venv, daemon)
    if source is from_a_wheel:
        borrowed = [line for line in maps.splitlines() if "libabsl" in line or "-proto" in line]
        assert borrowed and all(str(packages) in line for line in borrowed)
