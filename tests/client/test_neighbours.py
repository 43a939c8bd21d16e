"""libkcd beside other libraries, such as another protobuf or gRPC."""

import ctypes
import ctypes.util
import itertools
import os
import re
import sys

import pytest

from tests.client.user import finish
from tests.support.daemon import BUILD_DIR, SOURCE_DIR, kernel

LIBKCD = BUILD_DIR / "lib/libkcd.so"
NUMBERS = itertools.count()


def use_kcd():
    import kcd

    assert kcd.compile(kernel(next(NUMBERS))).artifact.startswith(b"\x89KCD")


def use_protoc():
    from grpc_tools import protoc

    assert protoc.main(["", f"-I{SOURCE_DIR}/proto", "-o/dev/null", "kcd/v1/service.proto"]) == 0


def use_grpcio():
    import grpc
    from google.protobuf import empty_pb2

    with grpc.insecure_channel(os.environ["KCD_ADDRESS"]) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        assert check(empty_pb2.Empty().SerializeToString())


def shut_down_the_systems_protobuf():
    protobuf = ctypes.CDLL(ctypes.util.find_library("protobuf"), os.RTLD_GLOBAL)
    protobuf._ZN6google8protobuf23ShutdownProtobufLibraryEv()


def take_turns(*names):
    for name in names * 2:
        globals()[name]()


@pytest.mark.parametrize("kcd_first", [True, False])
@pytest.mark.parametrize("other", [use_protoc, use_grpcio, shut_down_the_systems_protobuf])
def test_kcd_and_another_library_both_work_in_either_order(user, daemon, other, kcd_first):
    user.env["KCD_ADDRESS"] = daemon.address
    names = ["use_kcd", other.__name__]
    user.python(take_turns, *(names if kcd_first else reversed(names)))


def test_libkcd_takes_no_library_from_the_working_folder(user):
    for name in re.findall(r"^\s(lib\S+) =>", finish(user.start("ldd", LIBKCD)), re.MULTILINE):
        (user.folder / name).write_text("This is no library.")
    finish(user.start(sys.executable, "-c", f"import ctypes; ctypes.CDLL('{LIBKCD}')"))


def test_libkcd_loads_no_symbol_that_another_protobuf_or_grpc_has(user):
    """Whether sharing one ends in a crash depends on the other version, and on chance."""
    paths = re.findall(r"=> (/\S+)", finish(user.start("ldd", LIBKCD)))
    symbols = finish(user.start("nm", "--dynamic", "--defined-only", "--demangle", LIBKCD, *paths))
    assert "kcd_launch" in symbols
    assert re.findall(r"google::protobuf::\w+|\bgrpc(?:_core)?::\w+", symbols) == []
