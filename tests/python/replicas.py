"""Servers that restart on their own ports, and two ways to put them behind one address."""

import contextlib
import os
import socket
import struct
import subprocess
import threading

import pytest
from support import Server, eventually

# Several share one GPU.
_SMALL = ["--device-memory", "1GiB", "--cache-memory", "64MiB"]


def reserve(host="127.0.0.1", port=0):
    """Keeps others off a port. A server can bind it too, as this socket never listens."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, port))
    return holder


class Replica:
    """A real server that advertises its own address."""

    def __init__(self, *flags, host="127.0.0.1", port=0, env=None):
        self._env = env
        self._holder = reserve(host, port)
        self.port = self._holder.getsockname()[1]
        self.address = f"{host}:{self.port}"
        self._flags = ["--advertise", self.address, *_SMALL, *flags]
        self.start()

    def start(self):
        self.server = Server(*self._flags, listen=self.address, env=self._env)

    def kill(self):
        self.server.process.kill()
        self.server.stop()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self._holder.close()


class NameServer:
    """Answers every query for an IPv4 address with `hosts`, which a test may change."""

    def __init__(self, hosts):
        self.hosts = hosts
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 0))
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def address(self, port):
        """For a client, which then asks this server and no other."""
        return f"dns://127.0.0.1:{self._socket.getsockname()[1]}/replicas.test.:{port}"

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._socket.sendto(b"", self._socket.getsockname())
        self._thread.join()
        self._socket.close()

    def _serve(self):
        while (received := self._socket.recvfrom(512))[0]:
            query, asker = received
            # RFC 1035: a header of 12 bytes, then a name that ends in 0, its type and its class.
            question = query[12 : query.index(0, 12) + 5]
            hosts = self.hosts if question[-4:-2] == b"\0\1" else []
            header = query[:2] + struct.pack("!5H", 0x8180, 1, len(hosts), 0, 0)
            record = struct.pack("!3HIH", 0xC00C, 1, 1, 0, 4)
            answers = b"".join(record + socket.inet_aton(host) for host in hosts)
            self._socket.sendto(header + question + answers, asker)


@contextlib.contextmanager
def nginx(folder, http):
    """Gives the address of an nginx whose `http` block is http(address)."""
    if "ATTND_NGINX" not in os.environ:
        assert os.environ.get("REQUIRE_ORACLES") != "1", "set ATTND_NGINX to the path of nginx"
        pytest.skip("ATTND_NGINX does not name an nginx")
    with reserve() as holder:
        host, port = holder.getsockname()
        paths = ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")
        (folder / "nginx.conf").write_text(
            # As root it would look for the group "nobody", which Debian does not have.
            ("user root root;" if os.geteuid() == 0 else "")
            + "daemon off; master_process off; pid nginx.pid; events {} http { access_log off;"
            + "".join(f"{name}_temp_path {name};" for name in paths)
            + http(f"{host}:{port}")
            + "}"
        )
        command = [os.environ["ATTND_NGINX"], "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        with subprocess.Popen(command) as process:

            def listens():
                assert process.poll() is None
                with socket.socket() as probe:
                    return probe.connect_ex((host, port)) == 0

            try:
                eventually(listens)
                yield f"{host}:{port}"
            finally:
                process.kill()
