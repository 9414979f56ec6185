"""A real S3 store for the tests: SeaweedFS, on loopback."""

import contextlib
import http.client
import itertools
import json
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

BUCKET = "attnd"
KEYS = {"AWS_ACCESS_KEY_ID": "writer", "AWS_SECRET_ACCESS_KEY": "the-writers-secret"}
READ_ONLY_KEYS = {"AWS_ACCESS_KEY_ID": "reader", "AWS_SECRET_ACCESS_KEY": "the-readers-secret"}


def identity(keys, *actions):
    access, secret = keys.values()
    credentials = [{"accessKey": access, "secretKey": secret}]
    return {"name": access, "credentials": credentials, "actions": actions}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


class Seaweed:
    def __init__(self):
        assert "ATTND_WEED" in os.environ, "set ATTND_WEED to the path of SeaweedFS's weed"
        self._folder = tempfile.TemporaryDirectory()
        folder = Path(self._folder.name)
        identities = [
            identity(KEYS, "Read", "List", "Write"),
            identity(READ_ONLY_KEYS, "Read", "List"),
            # The tests' own requests are not signed.
            {"name": "anonymous", "actions": ["Admin"]},
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        parts = ["s3", "master", "volume", "filer"]
        names = [f"{part}.port{kind}" for part in parts for kind in ["", ".grpc"]]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        options = ports | {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "volume.max": 16,
            "volume.minFreeSpace": 0,
            "dir": folder,
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.localSocket": folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        self.address = f"127.0.0.1:{ports['s3.port']}"
        self._ports = ports.values()
        self._prefixes = itertools.count()
        with (folder / "log").open("w") as log:
            command = [os.environ["ATTND_WEED"], "server"]
            command += [f"-{name}={value}" for name, value in options.items()]
            self.process = subprocess.Popen(command, cwd=folder, env={}, stdout=log, stderr=log)

    def wait_until_ready(self):
        deadline = time.monotonic() + 120
        while not self._is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                log = Path(self._folder.name, "log").read_text()
                raise AssertionError(f"SeaweedFS did not start:\n{log}")
            time.sleep(0.1)

    def _is_ready(self):
        try:
            self.request("PUT", "")
            # The first write makes a volume. Later ones wait until the store is about 15 s old.
            return all(self.request("PUT", "/ready", b"x")[0] == 200 for _ in range(2))
        except ConnectionError:
            return False

    def request(self, method, target, body=None):
        """The status and the body. `target` follows the bucket's name."""
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=60)) as connection:
            connection.request(method, f"/{BUCKET}{target}", body)
            reply = connection.getresponse()
            return reply.status, reply.read()

    def bucket(self):
        """An empty place for contexts."""
        return Bucket(self, f"tests/{next(self._prefixes)}")

    def close(self):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()
        # It has no flag for where these go.
        for port in self._ports:
            for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                path.unlink()


class Bucket:
    """Give a server `--data` with `url`, and the variables in `env`."""

    def __init__(self, store, prefix):
        self.store, self.prefix = store, prefix
        self.url = f"s3://{BUCKET}/{prefix}"
        self.env = KEYS | {"AWS_ENDPOINT_URL_S3": f"http://{store.address}"}

    def _call(self, method, target, body=None):
        status, body = self.store.request(method, target, body)
        assert status < 300, body
        return body

    def _keys(self, query, element):
        page = ElementTree.fromstring(self._call("GET", query))
        keys = [key.text for key in page.iterfind(f"{{*}}{element}/{{*}}Key")]
        return keys, page.findtext("{*}IsTruncated") == "true"

    def objects(self, folder=""):
        """Below the prefix, as "blobs/NAME"."""
        keys, more = [], True
        while more:
            after = keys[-1] if keys else ""
            query = f"?list-type=2&prefix={self.prefix}/{folder}&start-after={after}"
            page, more = self._keys(query, "Contents")
            keys += page
        return [key.removeprefix(f"{self.prefix}/") for key in keys if not key.endswith("/")]

    def uploads(self):
        """The keys of unfinished multipart uploads."""
        return self._keys(f"?uploads&prefix={self.prefix}/", "Upload")[0]

    def read(self, key):
        return self._call("GET", f"/{self.prefix}/{key}")

    def write(self, key, data):
        self._call("PUT", f"/{self.prefix}/{key}", data)


class Folder:
    """A folder that a test can use as it does a Bucket."""

    def __init__(self, path):
        self.url, self.env = path, {}

    def objects(self, folder=""):
        files = (path for path in (self.url / folder).rglob("*") if path.is_file())
        return sorted(str(path.relative_to(self.url)) for path in files)

    def read(self, key):
        return (self.url / key).read_bytes()

    def write(self, key, data):
        (self.url / key).parent.mkdir(parents=True, exist_ok=True)
        (self.url / key).write_bytes(data)


@pytest.fixture(scope="session", autouse=True)
def start_seaweed_early(request):
    """It takes 15 s to start, in which other tests can run."""
    needed = any("seaweed" in item.fixturenames for item in request.session.items)
    if needed and "ATTND_WEED" in os.environ:
        request.getfixturevalue("starting_seaweed")


@pytest.fixture(scope="session")
def starting_seaweed():
    if "ATTND_WEED" not in os.environ and os.environ.get("REQUIRE_ORACLES") != "1":
        pytest.skip("set ATTND_WEED to the path of SeaweedFS's weed")
    with contextlib.closing(Seaweed()) as store:
        yield store


@pytest.fixture(scope="session")
def seaweed(starting_seaweed):
    starting_seaweed.wait_until_ready()
    return starting_seaweed
