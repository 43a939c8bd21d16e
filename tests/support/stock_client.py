"""A client made of grpcio and the .proto files, with none of kcd's own code.

The messages live in a private pool, because generated modules would be named `kcd` like the
Python package, and because tests hold several versions of the schema at once.
"""

import contextlib
import hashlib
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from tests.support.daemon import BUILD_DIR, PATIENCE, SOURCE_DIR


class Schema:
    """Has each message as an attribute. `edit` may change the descriptors of the files first."""

    def __init__(self, scratch: Path, edit=None):
        # A packed build has them, for machines without grpcio-tools.
        if not (output := BUILD_DIR / "kcd.descriptors").exists():
            output = scratch / output.name
            protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{SOURCE_DIR / 'proto'}"]
            sources = sorted(SOURCE_DIR.glob("proto/kcd/v1/*.proto"))
            subprocess.run([*protoc, "--include_imports", f"-o{output}", *sources], check=True)
        files = descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes()).file
        if edit:
            edit({message.name: message for file in files for message in file.message_type})
        self.pool = descriptor_pool.DescriptorPool()
        for file in files:
            self.pool.Add(file)

    def __getattr__(self, name):
        if not name[0].isupper():
            raise AttributeError(name)
        return message_factory.GetMessageClass(self.pool.FindMessageTypeByName(f"kcd.v1.{name}"))

    def connect(self, address):
        return Client(self, address)

    def artifact(self, response):
        """Reads a response's artifact as artifact.proto describes it."""
        assert response.WhichOneof("result") == "artifact", response.failure
        magic, version, length, checksum = struct.unpack_from("<8sIQ32s", response.artifact)
        message = response.artifact[52:]
        assert (magic, version, length) == (b"\x89KCD\r\n\x1a\n", 1, len(message))
        assert hashlib.sha256(message).digest() == checksum
        return self.Artifact.FromString(message)


class Client:
    def __init__(self, schema, address, credentials=None):
        self.schema = schema
        options = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.max_receive_message_length", -1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 100),
        ]
        if credentials:
            self.channel = grpc.secure_channel(address, credentials, options)
        else:
            authority = ("grpc.default_authority", "localhost")
            self.channel = grpc.insecure_channel(address, [authority, *options])

    def submit(self, request, timeout=PATIENCE, **options):
        """Returns a future. `request` is a dict in the JSON mapping, a message or bytes."""
        if isinstance(request, dict):
            request = json_format.ParseDict(request, self.schema.CompileKernelRequest())
        if not isinstance(request, bytes):
            request = request.SerializeToString()
        method = self.channel.unary_unary(
            "/kcd.v1.CompileService/CompileKernel",
            response_deserializer=self.schema.CompileKernelResponse.FromString,
        )
        return method.future(request, timeout=timeout, **options)

    def compile(self, request):
        return self.submit(request).result()

    def status(self):
        return self.schema.GetStatusResponse.FromString(self.call("kcd.v1.DaemonService/GetStatus"))

    def spans(self):
        return self.schema.GetTraceResponse.FromString(
            self.call("kcd.v1.DaemonService/GetTrace")
        ).spans

    def stop(self):
        self.call("kcd.v1.DaemonService/Stop")

    def is_healthy(self):
        return self.call("grpc.health.v1.Health/Check") == b"\x08\x01"  # status: SERVING

    def call(self, method, request=b""):
        return self.channel.unary_unary(f"/{method}")(request, timeout=PATIENCE)


@contextlib.contextmanager
def mock_daemon(compile_kernel):
    """The address of a server that answers CompileKernel with `compile_kernel(bytes, context)`."""
    methods = {"CompileKernel": grpc.unary_unary_rpc_method_handler(compile_kernel)}
    service = grpc.method_handlers_generic_handler("kcd.v1.CompileService", methods)
    server = grpc.server(ThreadPoolExecutor(1), [service])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield address
    finally:
        server.stop(0).wait()


def served_from(response):
    """Such as "memory". Fails the test unless the response has an artifact."""
    assert response.WhichOneof("result") == "artifact", response.failure
    return _enum_name(response, "served_from").removeprefix("served_from_")


def failure_kind(response):
    """Such as "timed_out". Fails the test unless the response has a failure."""
    assert response.WhichOneof("result") == "failure"
    return _enum_name(response.failure, "kind").removeprefix("kind_")


def refusal(code, call, *args):
    """The message with which `call` fails. Fails the test unless it has the named status code."""
    with pytest.raises(grpc.RpcError) as caught:
        call(*args)
    assert caught.value.code().name == code, caught.value.details()
    return caught.value.details()


def _enum_name(message, field):
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return values[getattr(message, field)].name.lower()
