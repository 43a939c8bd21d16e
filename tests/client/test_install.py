"""What C and C++ programs outside the checkout get."""

import os
import subprocess

import numpy as np
import pytest

from tests.client.user import finish, read_artifact
from tests.support.daemon import BUILD_DIR, SOURCE_DIR, example

PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(outside C CXX)
find_package(kcd 0.1 REQUIRED)
set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)
add_compile_options(-Wall -Wextra -Wpedantic -Werror)
add_executable(outside main.cc version.c)
target_link_libraries(outside kcd::kcd)

# The program has code of its own for kcd's schema, with the system's protobuf.
find_package(Protobuf REQUIRED)
target_sources(outside PRIVATE kcd/v1/plan.pb.cc)
target_include_directories(outside PRIVATE .)
set_source_files_properties(kcd/v1/plan.pb.cc PROPERTIES COMPILE_OPTIONS -w)
target_link_libraries(outside protobuf::libprotobuf)
"""

VERSION = """
#include <kcd/kcd.h>
const char* Version(void) { return kcd_version(); }
"""

MAIN = """
#include <fstream>
#include <iostream>
#include <kcd/kcd.hpp>

extern "C" const char* Version();

int main() {
  std::ifstream file("affine.kcd", std::ios::binary);
  const std::string artifact(std::istreambuf_iterator<char>(file), {});
  alignas(16) float x[2] = {1, 2};
  kcd::Client().Load(artifact).Call({kcd::Tensor("x", "float32", x, {2}),
                                     kcd::Tensor("out", "float32", x, {2}), kcd::Scalar("a", 4)});
  kcd::Check();
  std::cout << Version() << " " << x[0] << " " << x[1];
}
"""


def test_a_program_builds_against_the_installed_package_and_its_schema(user, schema):
    prefix = user.folder / "prefix"
    finish(user.start("cmake", "--install", BUILD_DIR / "client", "--prefix", prefix))
    assert (prefix / "include/kcd/v1/service.proto").exists()
    for name, text in {"CMakeLists.txt": PROJECT, "version.c": VERSION, "main.cc": MAIN}.items():
        (user.folder / name).write_text(text)
    finish(user.start("protoc", f"-I{prefix}/include", "--cpp_out=.", "kcd/v1/plan.proto"))
    finish(user.start("cmake", "-S.", "-Bbuild", f"-DCMAKE_PREFIX_PATH={prefix}"))
    finish(user.start("cmake", "--build", "build"))

    user.plug_in_gpus()
    user.write_artifact("affine.kcd", read_artifact(schema, "affine"))
    version = user.kcdctl("--version").split()[1]
    assert finish(user.start(user.folder / "build/outside")) == f"{version} 4 8"


LAYER_NORM = """
#include <fstream>
#include <iostream>
#include <kcd/kcd.hpp>

int main() {
  std::ifstream file("layer_norm.json");
  const std::string request(std::istreambuf_iterator<char>(file), {});
  float x[2][4] = {{1, 2, 4, 9}, {0, 0, 1, 5}}, dy[2][4] = {{1, 0, 2, 0}, {3, 1, 0, 1}};
  float w[4] = {1, 2, 3, 4}, b[4] = {5, 6, 7, 8}, y[2][4], dx[2][4], dw[4], db[4];
  const auto rows = [](auto name, void* at) { return kcd::Tensor(name, "float32", at, {2, 4}); };
  const auto row = [](auto name, void* at) { return kcd::Tensor(name, "float32", at, {4}); };
  kcd::Client().Compile(request).Call({rows("x", x), rows("dy", dy), rows("y", y), rows("dx", dx),
                                       row("w", w), row("b", b), row("dw", dw), row("db", db)});
  std::cout << y[1][3] << " " << dx[0][2] << " " << dw[0] << " " << db[0];
}
"""


def test_a_layer_norm_and_its_gradients_run_from_cpp_and_from_kcdctl(user):
    request = example("layer_norm.json", target="host")
    for tensor in request["tensors"]:
        tensor |= {"dtype": "float32", "shape": [2, 4][-len(tensor["shape"]) :]}
    user.write("layer_norm.json", request)
    (user.folder / "main.cc").write_text(LAYER_NORM)
    library, include = BUILD_DIR / "lib", SOURCE_DIR / "client/cpp/include"
    flags = (f"-I{include}", f"-L{library}", f"-Wl,-rpath,{library}", "-lkcd")
    finish(user.start("c++", "-std=c++17", "main.cc", *flags, "-o", "main"))
    # From eager PyTorch, in float64.
    expected = [14.79099, 1.378881, -3.156146, 4]
    printed = finish(user.start(user.folder / "main"))
    assert [*map(float, printed.split())] == pytest.approx(expected, rel=1e-5)

    np.save(user.folder / "x.npy", [[1, 2, 4, 9], [0, 0, 1, 5]])
    np.save(user.folder / "dy.npy", [[1, 0, 2, 0], [3, 1, 0, 1]])
    user.kcdctl("run", "layer_norm.json", "--in=x=x.npy", "--in=dy=dy.npy", "--out=dw=dw.npy")
    assert np.load(user.folder / "dw.npy")[0] == pytest.approx(expected[2], rel=1e-5)


def test_the_library_exports_only_kcd_functions():
    command = ["nm", "--dynamic", "--defined-only", BUILD_DIR / "lib/libkcd.so"]
    lines = subprocess.check_output(command, text=True, env={**os.environ, "LC_ALL": "C"})
    symbols = [line.split()[2] for line in lines.splitlines() if line.split()[1] != "A"]
    assert "kcd_launch@@KCD_1" in symbols
    assert [symbol for symbol in symbols if not symbol.startswith("kcd_")] == []
