"""The servers that a fleet stands on, each on a loopback port of its own."""

import contextlib
import os
import queue
import re
import shutil
import socket
import subprocess
import threading
import time

from tests.support.daemon import BUILD_DIR, PATIENCE, SOURCE_DIR, wait_for


def find_server(name):
    unpacked = BUILD_DIR / "servers/usr"
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:{unpacked}/bin:{unpacked}/sbin")
    assert path, f"{name} is missing; scripts/test fetches it"
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Process:
    """A context that runs a server, with its output in a file."""

    def run(self, log, *command, **options):
        self._log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                **options,
            )

    @property
    def log(self):
        return self._log.read_text()

    def wait_until_it_says(self, text):
        wait_for(lambda: text in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class Redis(Process):
    """It keeps nothing on disk. With `tls`, the files of its certificate and its clients' CA."""

    def __init__(self, folder, tls=None):
        self.port = free_port()
        self.url = f"{'rediss' if tls else 'redis'}://127.0.0.1:{self.port}"
        self._socket = folder / f"redis-{self.port}.sock"
        self._settings = ["--dir", folder, "--unixsocket", self._socket, "--port", self.port]
        if tls:
            own, authority = tls
            self._settings += ["--port", 0, "--tls-port", self.port, "--tls-cert-file", own]
            self._settings += ["--tls-key-file", own, "--tls-ca-cert-file", authority]
        self.start()

    def start(self):
        command = [find_server("redis-server"), "--bind", "127.0.0.1", "--save", ""]
        self.run(self._socket.with_suffix(".log"), *command, *self._settings)
        self.wait_until_it_says("accept connections")

    def __call__(self, *words):
        """Runs a command."""
        words = [word if isinstance(word, bytes) else str(word).encode() for word in words]
        with socket.socket(socket.AF_UNIX) as link:
            link.settimeout(PATIENCE)
            link.connect(str(self._socket))
            link.sendall(
                b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(w), w) for w in words)
            )
            with link.makefile("rb") as replies:
                return _read_reply(replies)

    def keys(self, kind):
        return sorted(name.decode() for name in self("KEYS", f"*v1:{kind}:*"))

    def counter(self, name):
        return int(re.search(rf"^{name}:(\d+)", self("INFO").decode(), re.MULTILINE)[1])


def _read_reply(replies):
    line = replies.readline()
    kind, text = line[:1], line[1:-2]
    assert kind != b"-", text
    if kind == b"+":
        return text
    if kind == b"*":
        return [_read_reply(replies) for _ in range(int(text))]
    if kind == b"$":
        return None if text == b"-1" else replies.read(int(text) + 2)[:-2]
    return int(text)


class BadNetwork:
    """A context that stands before a Redis and spoils its replies, as its attributes say."""

    def __init__(self, redis):
        # Seconds by which each reply is late.
        self.delay = 0
        # Gives what is passed on in place of each piece.
        self.rewrite = lambda piece: piece
        # Replies are held back while it is clear.
        self.flowing = threading.Event()
        self.flowing.set()
        # And so are new connections while this is.
        self.accepting = threading.Event()
        self.accepting.set()
        self._redis = redis
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.url = f"redis://127.0.0.1:{self._sockets[0].getsockname()[1]}"
        self._spawn(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for one in self._sockets:
            with one, contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

    @staticmethod
    def _spawn(work, *arguments):
        def run():
            with contextlib.suppress(OSError):
                work(*arguments)

        threading.Thread(target=run, daemon=True).start()

    def _accept(self):
        while True:
            near, _ = self._sockets[0].accept()
            self.accepting.wait()
            far = socket.create_connection(("127.0.0.1", self._redis.port))
            for one in (near, far):
                one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets.append(one)
            late = queue.SimpleQueue()
            self._spawn(self._pass_commands, near, far)
            self._spawn(self._take_replies, far, late)
            self._spawn(self._pass_replies, late, near)

    @staticmethod
    def _pass_commands(near, far):
        while piece := near.recv(1 << 16):
            far.sendall(piece)
        far.shutdown(socket.SHUT_RDWR)

    def _take_replies(self, far, late):
        while piece := far.recv(1 << 16):
            late.put((time.monotonic() + self.delay, self.rewrite(piece)))
        late.put(None)

    def _pass_replies(self, late, near):
        for due, piece in iter(late.get, None):
            self.flowing.wait()
            time.sleep(max(0, due - time.monotonic()))
            near.sendall(piece)
        near.shutdown(socket.SHUT_RDWR)


class Authority:
    """Issues certificates."""

    _NEW = ("req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")

    def __init__(self, folder, name):
        self.file = folder / f"{name}.pem"
        self._key = folder / f"{name}.key"
        openssl(*self._NEW, "-subj", f"/CN={name}", "-keyout", self._key, "-out", self.file)

    def issue(self, name, names="IP:127.0.0.1"):
        """A file that holds a certificate, and then its key."""
        file, key = self.file.with_stem(name), self._key.with_stem(name)
        openssl(
            *(*self._NEW, "-subj", f"/CN={name}", "-CA", self.file, "-CAkey", self._key),
            *("-addext", "basicConstraints=CA:FALSE", "-addext", f"subjectAltName={names}"),
            *("-keyout", key, "-out", file),
        )
        file.write_text(file.read_text() + key.read_text())
        return file

    def expire(self, file):
        """A copy of what `issue` gave, whose time is over."""
        old = file.with_stem(file.stem + "-expired")
        key = file.with_suffix(".key")
        openssl("req", "-new", "-subj", "/CN=expired", "-key", key, "-out", old)
        signer = ("-CA", self.file, "-CAkey", self._key)
        openssl("x509", "-req", "-in", old, *signer, "-days", 0, "-out", old)
        old.write_text(old.read_text() + key.read_text())
        time.sleep(1)
        return old


def openssl(*words):
    done = subprocess.run(["openssl", *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class Balancer(Process):
    """HAProxy with the configuration that kcd ships, in which only addresses and paths change."""

    def __init__(self, folder, certificates, daemons):
        text = (SOURCE_DIR / "daemon/packaging/haproxy.cfg").read_text()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.address = f"127.0.0.1:{listener.getsockname()[1]}"
            changes = {
                "bind :7433": f"bind fd@{listener.fileno()}",
                # A test may not be allowed so many descriptors.
                "maxconn 8000": "maxconn 400",
                "/etc/haproxy/kcd": str(certificates),
                **{f"10.0.0.{n}:7433": address for n, address in enumerate(daemons, 1)},
            }
            for old, new in changes.items():
                assert old in text
                text = text.replace(old, new)
            assert "10.0.0." not in text
            config = folder / "haproxy.cfg"
            config.write_text(text)
            command = [find_server("haproxy"), "-db", "-f", config]
            self.run(folder / "haproxy.log", *command, pass_fds=[listener.fileno()])
