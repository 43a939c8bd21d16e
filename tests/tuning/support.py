"""A kernel on the stand-in GPU whose fastest configuration is known, and a daemon that misleads."""

import contextlib
import ctypes
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.client import arrays

REQUEST = {
    "tensors": [{"name": "x", "dtype": "float32", "shape": [1 << 16]}],
    "pointwise": {"code": "out = x * 3", "outputs": ["out"]},
}
# Of a block, with one run of 4 in each of 256 threads.
BLOCK = 1024


class Gpu:
    """A pointwise kernel is fastest on it with `best` runs in a thread, for REQUEST's shape."""

    def __init__(self, best=4):
        self.stream = arrays.install_cupy()
        self.driver = ctypes.CDLL("libcuda.so.1")
        grid = f" grid={(1 << 16) // BLOCK // best},".encode()
        self._cost = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_char_p)(
            lambda line: 0.8 if grid in line else 1
        )
        self.driver.StandInSetCost(self._cost)

    def array(self, count=1 << 16):
        memory = np.zeros(count + 4, np.float32)
        return arrays.CuPyArray.of(memory[-memory.ctypes.data % 16 // 4 :][:count])

    def call(self, kernel, count=1 << 16):
        """The runs in a thread of the kernel that gave the result, and whether any was timed."""
        arrays.take_log()
        kernel(x=self.array(count))
        self.log = arrays.take_log()
        blocks = int(re.search(r"^launch kcd_pointwise .* grid=(\d+),", self.log[-1])[1])
        return round(count / BLOCK / blocks), any(line.startswith("event") for line in self.log)


def call(request=REQUEST, tune=False, best=4):
    """For a process of its own."""
    import kcd

    print(*Gpu(best).call(kcd.compile(request, tune=tune)), end="")


@contextlib.contextmanager
def go_between(daemon, folder, answer):
    """Gives an address, and the methods called there. `answer` takes a call's method, bytes and
    context, and a function that asks the daemon."""
    import grpc

    methods = []

    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            method = details.method.rpartition("/")[2]

            def handle(request, context):
                methods.append(method)
                try:
                    return answer(
                        method,
                        request,
                        context,
                        lambda: daemon.client.call(details.method[1:], request),
                    )
                except grpc.RpcError as error:
                    context.abort(error.code(), error.details())

            return grpc.unary_unary_rpc_method_handler(handle)

    server = grpc.server(ThreadPoolExecutor(4), [Handler()])
    server.add_insecure_port(address := f"unix:{folder}/between.sock")
    server.start()
    try:
        yield address, methods
    finally:
        server.stop(0).wait()
