"""Tokens and TLS on the real server, seen through plain gRPC."""

import shutil
import time

import certificates
import grpc
import pytest
from support import Server, eventually, run, server_binary
from wire import attention, call, connect, port_of, status, stream

from attnd.v1 import attnd_pb2, cache_pb2

METHODS = [method.name for method in attnd_pb2.DESCRIPTOR.services_by_name["Attnd"].methods]


def refusal_at_start(*flags):
    done = run(server_binary(), "--listen", "127.0.0.1:0", "--device", "cpu", *flags)
    assert done.returncode > 0
    assert "listening" not in done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A server with the tokens `ann` and `bob`, which may each have 3 caches, and a channel."""
    path = tmp_path_factory.mktemp("tokens") / "tokens"
    path.write_text("ann\nbob\n")
    flags = ["--token-file", path, "--max-caches-per-caller", "3"]
    with Server(*flags) as server, connect(server.address) as channel:
        yield server, channel


@pytest.mark.parametrize("method", METHODS)
def test_every_method_needs_a_token(guarded, method):
    assert status(guarded[1], method) == "UNAUTHENTICATED"
    assert status(guarded[1], method, token="ann") in ("OK", "INVALID_ARGUMENT")


@pytest.mark.parametrize("shown", ["Bearer an", "Bearer anna", "Bearer ANN", "Bearer ", "ann"])
def test_a_near_miss_is_refused(guarded, shown):
    assert status(guarded[1], "Info", metadata=[("authorization", shown)]) == "UNAUTHENTICATED"


def test_a_caller_without_a_token_is_refused_before_it_sends_a_message(guarded):
    assert stream(guarded[1], "Attention", []).code().name == "UNAUTHENTICATED"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_token_file_from_windows_works_and_stays_out_of_the_log(tmp_path, capsys, encoding):
    text = "first-secret\r\n\r\n# retired\r\n  second-secret \r\nthird-secret"
    mark = "\ufeff" if encoding == "utf-16-be" else ""
    (tmp_path / "tokens").write_bytes((mark + text).encode(encoding))
    with Server("--token-file", tmp_path / "tokens") as server, connect(server.address) as channel:
        for token in ["first-secret", "second-secret", "third-secret"]:
            assert status(channel, "Info", token=token) == "OK"
        for token in ["wrong-secret", "# retired", ""]:
            assert status(channel, "Info", token=token) == "UNAUTHENTICATED"
    log = server.output + capsys.readouterr().out
    assert "UNAUTHENTICATED" in log
    assert "secret" not in log


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "No such file"),
        (b"\n# none\n", "no token"),
        (b"a\nBearer secret\n", "line 2"),
        (b"ann: #secret\n", "line 1"),
        (b": secret\n", "line 1"),
        (b"ann: secret\nbob: secret\n", "another owner"),
    ],
)
def test_a_bad_token_file_is_an_error(tmp_path, contents, cause):
    if contents is not None:
        (tmp_path / "tokens").write_bytes(contents)
    output = refusal_at_start("--token-file", tmp_path / "tokens")
    assert "--token-file" in output
    assert cause in output
    assert "secret" not in output


def test_an_empty_path_does_not_turn_tokens_off():
    assert "--token-file" in refusal_at_start("--token-file", "")


def test_a_cache_belongs_to_its_token_on_every_transport(guarded):
    server, channel = guarded
    cache = cache_pb2.CacheRequest(id=call(channel, "OpenCache", token="bob")[0].id)
    step = attention(caches=cache_pb2.Caches(ids=cache.id, changes=[1]))
    uses = {
        "Attention": step,
        "ReadCache": cache_pb2.ReadCacheRequest(caches=cache_pb2.Caches(ids=cache.id)),
        "WriteCache": cache_pb2.WriteCacheRequest(k=step.k, v=step.v, caches=step.caches),
        "TruncateCache": cache_pb2.TruncateCacheRequest(caches=step.caches, lengths=[0]),
    } | dict.fromkeys(["DescribeCache", "ForkCache", "CloseCache"], cache)
    for method, request in uses.items():
        assert status(channel, method, request, token="ann") == "PERMISSION_DENIED", method
    as_ann = [("authorization", "Bearer ann")]
    header = attnd_pb2.ChunkedRequest(header=attnd_pb2.Call(attention=step))
    assert stream(channel, "Chunked", [header], as_ann).code().name == "PERMISSION_DENIED"
    [reply] = stream(channel, "Steps", [header.header], as_ann)
    assert attnd_pb2.StepReply.FromString(reply).code == grpc.StatusCode.PERMISSION_DENIED.value[0]

    with connect(server.address) as other:
        assert status(other, "Attention", step, token="bob") == "OK"
        assert status(other, "CloseCache", cache, token="bob") == "OK"


def test_a_tokens_caches_are_counted_over_all_its_connections(guarded):
    server, channel = guarded
    caches = [call(channel, "OpenCache", token="bob")[0] for _ in range(3)]
    with connect(server.address) as other:
        assert status(other, "OpenCache", token="bob") == "RESOURCE_EXHAUSTED"
    assert status(channel, "OpenCache", token="ann") == "OK"
    for cache in caches:
        call(channel, "CloseCache", cache_pb2.CacheRequest(id=cache.id), token="bob")


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """NAME.pem and NAME.key for three parties, each its own authority."""
    folder = tmp_path_factory.mktemp("pki")
    for name in ["old", "new", "caller"]:
        certificates.make(folder, name, hosts="IP:127.0.0.1")
    return folder


def reaches(server, pki, trusting, showing=None):
    own = [(pki / f"{showing}.{kind}").read_bytes() for kind in ["key", "pem"] if showing]
    credentials = grpc.ssl_channel_credentials((pki / f"{trusting}.pem").read_bytes(), *own)
    with connect(server.address, credentials) as channel:
        return status(channel, "Info") == "OK"


def test_mutual_tls_admits_only_known_callers_and_leaves_health_in_plaintext(pki):
    tls = ["--tls-cert", pki / "old.pem", "--tls-key", pki / "old.key"]
    callers = ["--tls-client-ca", pki / "caller.pem"]
    with Server(*tls, *callers, "--health-listen", "127.0.0.1:0") as server:
        assert reaches(server, pki, "old", showing="caller")
        assert not reaches(server, pki, "old")
        assert not reaches(server, pki, "old", showing="new")
        with connect(server.address) as main, connect(port_of(server, "health")) as health:
            assert status(main, "Info") == "UNAVAILABLE"
            assert status(health, "Info") == "UNIMPLEMENTED"
        assert run(server_binary(), "--check-health", port_of(server, "health")).returncode == 0


def test_changed_certificates_are_taken_up_and_old_connections_go_on(pki, tmp_path):
    def install(source, name):
        shutil.copy(pki / source, tmp_path / "next")
        (tmp_path / "next").replace(tmp_path / name)

    for source, name in [("old.pem", "cert"), ("old.key", "key"), ("caller.pem", "client-ca")]:
        install(source, name)
    flags = [x for name in ["cert", "key", "client-ca"] for x in (f"--tls-{name}", tmp_path / name)]
    own = [(pki / name).read_bytes() for name in ["old.pem", "caller.key", "caller.pem"]]
    with (
        Server(*flags) as server,
        connect(server.address, grpc.ssl_channel_credentials(*own)) as old,
    ):
        assert status(old, "Info") == "OK"
        # Long enough for the server to see a certificate without its key.
        install("new.pem", "cert")
        time.sleep(1.2)
        assert not reaches(server, pki, "new", showing="caller")
        install("new.key", "key")
        install("old.pem", "client-ca")
        eventually(lambda: reaches(server, pki, "new", showing="old"))
        assert not reaches(server, pki, "new", showing="caller")
        assert status(old, "Info") == "OK"


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"cert": "old.pem"}, "--tls-key"),
        ({"client-ca": "old.pem"}, "--tls-cert"),
        ({"cert": "absent.pem", "key": "old.key"}, "No such file"),
        ({"cert": "old.key", "key": "old.pem"}, "--tls-cert"),
        ({"cert": "old.pem", "key": "new.key"}, "mismatch"),
        ({"cert": "old.pem", "key": "old.key", "client-ca": "old.key"}, "--tls-client-ca"),
    ],
)
def test_bad_tls_files_are_named(pki, files, named):
    assert named in refusal_at_start(*(f"--tls-{x}={pki / name}" for x, name in files.items()))


def test_listening_beyond_loopback_unguarded_is_warned_of(server, tmp_path):
    # The warning comes before the port is bound, and this one is taken.
    everywhere = ["--device", "cpu", "--listen", server.address.replace("127.0.0.1", "0.0.0.0")]
    assert "no authentication" in run(server_binary(), *everywhere).stdout
    (tmp_path / "tokens").write_text("ann")
    output = run(server_binary(), *everywhere, "--token-file", tmp_path / "tokens").stdout
    assert "no authentication" not in output
    assert "in the clear" in output
    assert "authentication" not in server.output
