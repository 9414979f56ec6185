"""An HTTP proxy on loopback, through which a test decides what becomes of each request."""

import contextlib
import http.client
import ssl
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    method: str
    path: str
    headers: dict[str, str]
    body: bytes

    def unsigned(self, *without):
        """As the test's own, so that the store takes it though it has been changed."""
        dropped = {"authorization", "x-amz-security-token", "x-amz-date", *without}
        headers = {name: value for name, value in self.headers.items() if name not in dropped}
        return Request(self.method, self.path, headers, self.body)

    @property
    def commits(self):
        return self.method == "POST" and "/contexts/" in self.path and "uploadId=" in self.path


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    # Whether the connection ends half-way through the body.
    cut: bool = False


def error(status, code, message=""):
    return Reply(status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode())


class Proxy:
    """`answer(request)` gives a Reply, or None to hang up. It starts as `forward`."""

    def __init__(self, target=None, identity=None):
        self.target, self.answer, self.seen = target, self.forward, []
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def serve(self):
                headers = {name.lower(): value for name, value in self.headers.items()}
                size = int(headers.get("content-length", 0))
                request = Request(self.command, self.path, headers, self.rfile.read(size))
                proxy.seen.append(request)
                reply = proxy.answer(request) if len(request.body) == size else None
                self.close_connection = reply is None or reply.cut
                if reply is not None:
                    self.send_response_only(reply.status)
                    for header in ({"content-length": len(reply.body)} | reply.headers).items():
                        self.send_header(*header)
                    self.end_headers()
                    if self.command != "HEAD":
                        self.wfile.write(reply.body[: len(reply.body) // (1 + reply.cut)])

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve  # noqa: N815

            def handle(self):
                with contextlib.suppress(OSError):
                    super().handle()

        class Listener(ThreadingHTTPServer):
            request_queue_size = 256

        self._server = Listener(("127.0.0.1", 0), Handler)
        if identity:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(identity.cert, identity.key)
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if identity else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def forward(self, request):
        with contextlib.closing(http.client.HTTPConnection(self.target, timeout=60)) as connection:
            connection.request(request.method, request.path, request.body or None, request.headers)
            reply = connection.getresponse()
            headers = {name.lower(): value for name, value in reply.getheaders()}
            headers.pop("transfer-encoding", None)
            return Reply(reply.status, reply.read(), headers)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()
