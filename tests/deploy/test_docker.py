"""The manual's Docker commands, from the real client to a mock engine that records them."""

import io
import json
import os
import re
import socketserver
import tarfile
import tempfile
import threading
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

import pytest
from manifests import IMAGE_VARIABLES, image_port
from manual import example
from programs import DEPLOY, ROOT, run, serving

REPLIES = {"Id": "0" * 64, "State": {"Running": True}, "ExitCode": 0}


class Engine(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        url = urlsplit(self.path)
        self.server.requests[url.path.rpartition("/")[2]] = parse_qs(url.query), self.read_body()
        if "Upgrade" in self.headers:
            # The stream of a command's output, which ends at once.
            self.wfile.write(b"HTTP/1.1 101 UPGRADED\r\n\r\n")
            self.close_connection = True
            return
        body = b"" if self.command == "HEAD" else json.dumps(REPLIES).encode()
        self.send_response_only(200)
        self.send_header("Api-Version", "1.47")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_POST = answer  # noqa: N815

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            chunks.append(chunk)
        return b"".join(chunks)


@pytest.fixture(scope="module")
def requests():
    """The query and the body of each request, by the last word of its path."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socketserver.ThreadingUnixStreamServer(f"{folder}/engine", Engine) as engine,
    ):
        engine.requests = {}
        threading.Thread(target=engine.serve_forever, args=[0.01]).start()
        # Without BuildKit, a build is one request that holds its context.
        settings = {"HOST": f"unix://{folder}/engine", "CONFIG": folder, "BUILDKIT": "0"}
        variables = {f"DOCKER_{name}": value for name, value in settings.items()}
        try:
            code = example("deploy.md", "docker build")
            run("bash", "-ec", code, cwd=ROOT, env=variables | {"PATH": os.environ["PATH"]})
        finally:
            engine.shutdown()
    return engine.requests


def test_the_build_context_is_enough_to_configure_the_server(requests, tmp_path):
    with tarfile.open(fileobj=io.BytesIO(requests["build"][1])) as context:
        context.extractall(tmp_path, filter="data")
    assert (tmp_path / "deploy/entrypoint.sh").exists()
    assert not (tmp_path / "tests").exists()
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", "-GNinja")
    assert "package" in run(tmp_path / "run", "help")


def test_the_container_has_that_image_a_port_on_loopback_and_time_to_stop(requests, unpacked):
    container = json.loads(requests["create"][1])
    version = run(unpacked / "bin/attnd", "--version").split()[1]
    assert [container["Image"]] == requests["build"][0]["t"] == [f"attnd:{version}"]
    ((port, (published,)),) = container["HostConfig"]["PortBindings"].items()
    assert (port, published["HostIp"]) == (f"{image_port('ATTND_LISTEN')}/tcp", "127.0.0.1")
    waits = re.findall(
        r"--(?:drain|hand-over|max-compute)-seconds SECONDS \[(\d+)\]",
        run(unpacked / "bin/attnd", "--help"),
    )
    assert len(waits) == 3
    assert container["StopTimeout"] > sum(map(int, waits))


def test_the_command_in_the_container_gets_verified_replies(requests, unpacked):
    container, execution = (json.loads(requests[name][1]) for name in ("create", "exec"))
    variables = IMAGE_VARIABLES | {"PATH": f"{unpacked}/bin:{os.defpath}", "ATTND_DATA": "none"}
    with serving(DEPLOY / "entrypoint.sh", *container["Cmd"] or [], **variables) as addresses:
        briefly = ["--warm-up=0", "--seconds=0.2", f"--address={addresses['listening']}"]
        assert "checked replies agree" in run(*execution["Cmd"], *briefly, env=variables)
