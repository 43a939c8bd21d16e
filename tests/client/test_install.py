"""What C and C++ programs outside the checkout get."""

import os
import subprocess

from tests.client.user import finish, read_artifact
from tests.support.daemon import BUILD_DIR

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


def test_the_library_exports_only_kcd_functions():
    command = ["nm", "--dynamic", "--defined-only", BUILD_DIR / "lib/libkcd.so"]
    lines = subprocess.check_output(command, text=True, env={**os.environ, "LC_ALL": "C"})
    symbols = [line.split()[2] for line in lines.splitlines() if line.split()[1] != "A"]
    assert "kcd_launch@@KCD_1" in symbols
    assert [symbol for symbol in symbols if not symbol.startswith("kcd_")] == []
