"""What is particular to saved contexts in a bucket. test_server_contexts.py has the rest."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import parse_qs

import certificates
import grpc
import numpy as np
import pytest
from bucket import KEYS, READ_ONLY_KEYS
from faulty_proxy import Proxy, Reply, error
from raw_contexts import Caller, allowing, calling, refused, rows
from support import Server, eventually, run, server_binary
from wire import WITH_METRICS, metrics

import attnd

IDS = list(range(150))
NO_KEYS = dict.fromkeys(KEYS, "")


@pytest.fixture
def bucket(seaweed):
    return seaweed.bucket()


@pytest.fixture
def proxy(seaweed):
    with Proxy(seaweed.address) as proxy:
        yield proxy


def using(bucket, *flags, through=None, **variables):
    if through:
        variables["AWS_ENDPOINT_URL_S3"] = through.url
    return calling(
        "--data", bucket.url, "--hand-over-seconds=0", *flags, env=bucket.env | variables
    )


def refusal(bucket, *flags, data=None, **variables):
    """What a server says as it refuses to start."""
    flags = ["--device=cpu", "--listen=127.0.0.1:0", "--data", data or bucket.url, *flags]
    done = run(server_binary(), *flags, timeout=60, **bucket.env | variables)
    assert done.returncode == 1, done.stdout
    return done.stdout


def succeeds(call):
    with allowing("UNAVAILABLE"):
        call()
        return True
    return False


def test_wrong_settings_are_named_and_no_secret_is_repeated(bucket):
    endpoint = bucket.env["AWS_ENDPOINT_URL_S3"].replace("//", "//me:hunter2@")
    for words, output in [
        ("403 SignatureDoesNotMatch", refusal(bucket, AWS_SECRET_ACCESS_KEY="hunter2")),
        ("404 NoSuchBucket", refusal(bucket, data="s3://missing")),
        ("--data must be s3://BUCKET", refusal(bucket, data="s3://me:hunter2@attnd/x")),
        ("AWS_ENDPOINT_URL_S3 must be", refusal(bucket, AWS_ENDPOINT_URL_S3=endpoint)),
        ("at least 2", refusal(bucket, "--s3-lease-seconds=1")),
    ]:
        assert words in output
        assert "hunter2" not in output


def test_credentials_are_sought_only_where_it_is_told_to(bucket, tmp_path):
    profile = tmp_path / "credentials"
    profile.write_text("\n".join(["[default]", *(f"{k.lower()}={v}" for k, v in KEYS.items())]))
    with Proxy() as metadata:
        metadata.answer = lambda request: Reply(404)
        elsewhere = {
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": metadata.url,
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": metadata.url,
            "AWS_SHARED_CREDENTIALS_FILE": str(profile),
        }
        assert "nowhere else" in refusal(bucket, **NO_KEYS, **elsewhere)
        with using(bucket, **elsewhere) as caller:
            caller.save_new("a", IDS)
    assert metadata.seen == []


@pytest.mark.parametrize(
    ("method", "header", "words"),
    [
        ("PUT", "if-none-match", "allows a PUT with If-None-Match"),
        ("PUT", "if-match", "allows a PUT with If-Match"),
        ("POST", "if-none-match", "allows a multipart upload with If-None-Match"),
        ("DELETE", "if-match", "allows a DELETE with If-Match"),
        ("GET", "range", "does not give the range"),
    ],
)
def test_a_store_that_ignores_a_header_is_refused(bucket, proxy, method, header, words):
    proxy.answer = lambda r: proxy.forward(r.unsigned(header) if r.method == method else r)
    assert words in refusal(bucket, AWS_ENDPOINT_URL_S3=proxy.url)
    assert (bucket.objects(), bucket.uploads()) == ([], [])


def test_a_store_that_does_not_abort_uploads_is_refused(bucket, proxy):
    proxy.answer = lambda r: (
        Reply(204) if r.method == "DELETE" and "uploadId" in r.path else proxy.forward(r)
    )
    assert "an upload that was aborted" in refusal(bucket, AWS_ENDPOINT_URL_S3=proxy.url)


def test_keys_that_can_only_read_can_open(bucket):
    with using(bucket) as writer:
        writer.save_new("a", IDS)
    with using(bucket, **READ_ONLY_KEYS) as reader:
        assert "can be opened, but not saved" in reader.server.output
        reader.assert_holds(reader.open_prefix(IDS).cache.id, IDS)
        with refused("FAILED_PRECONDITION", "403 AccessDenied"):
            reader.save_new("b", IDS)


def test_https_needs_a_certificate_that_is_trusted_for_that_name(bucket, seaweed, tmp_path):
    authority = certificates.make(tmp_path, "authority")
    trusting = {"AWS_CA_BUNDLE": str(authority.cert)}
    right = certificates.make(tmp_path, "right", signer=authority, hosts="IP:127.0.0.1")
    wrong = certificates.make(tmp_path, "wrong", signer=authority, hosts="DNS:other.test")
    briefly = "--s3-timeout-seconds=2"
    with Proxy(seaweed.address, wrong) as secure:
        assert "TLS handshake" in refusal(
            bucket, briefly, AWS_ENDPOINT_URL_S3=secure.url, **trusting
        )
    with Proxy(seaweed.address, right) as secure:
        assert "TLS handshake" in refusal(bucket, briefly, AWS_ENDPOINT_URL_S3=secure.url)
        assert secure.seen == []
        with using(bucket, through=secure, **trusting) as caller:
            caller.save_new("a", IDS * 100)
            caller.assert_holds(caller.open("a").cache.id, IDS * 100)


def test_a_web_identity_is_renewed_from_its_file_and_stays_out_of_the_log(
    bucket, proxy, tmp_path, capfd
):
    token, forms, expired = tmp_path / "token", [], set()

    def assume_role(request):
        forms.append(parse_qs(request.body.decode()))
        shown = forms[-1]["WebIdentityToken"][0]
        if shown == "SECRET-stale":
            denial = error(400, "InvalidIdentityToken", shown).body
            return Reply(400, b"<ErrorResponse>%s</ErrorResponse>" % denial)
        fields = {
            "AccessKeyId": f"key{len(forms)}",
            "SecretAccessKey": "SECRET",
            "SessionToken": f"SECRET-session/{len(forms)}+=",
            "Expiration": time.strftime("%FT%TZ", time.gmtime(time.time() + lifetime)),
        }
        inner = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        for name in [
            "Credentials",
            *(f"AssumeRoleWithWebIdentity{s}" for s in ["Result", "Response"]),
        ]:
            inner = f"<{name}>\n  {inner}\n</{name}>"
        return Reply(200, inner.encode())

    def store(request):
        number = re.search(
            r"Credential=key(\d+)/\d+/eu-west-3/s3/", request.headers["authorization"]
        )
        session = request.headers["x-amz-security-token"]
        assert session == f"SECRET-session/{number[1]}+="
        if int(number[1]) in expired:
            return error(400, "ExpiredToken", session)
        return proxy.forward(request.unsigned())

    with Proxy() as sts:
        sts.answer, proxy.answer = assume_role, store
        variables = NO_KEYS | {
            "AWS_ENDPOINT_URL_S3": proxy.url,
            "AWS_ENDPOINT_URL_STS": sts.url,
            "AWS_REGION": "eu-west-3",
            "AWS_ROLE_ARN": "arn:aws:iam::1:role/attnd",
            "AWS_WEB_IDENTITY_TOKEN_FILE": str(token),
        }
        token.write_text("SECRET-stale")
        output = refusal(bucket, **variables)
        assert "STS answered 400 InvalidIdentityToken" in output
        token.write_text("SECRET-first+&\n")
        lifetime = 2
        with using(bucket, **variables) as caller:
            caller.save_new("a", IDS)
            assert forms[-1]["WebIdentityToken"] == ["SECRET-first+&"]
            assert forms[-1]["RoleArn"] == [variables["AWS_ROLE_ARN"]]
            lifetime = 3600
            (tmp_path / "next").write_text("SECRET-second")
            (tmp_path / "next").replace(token)
            eventually(lambda: forms[-1]["WebIdentityToken"] == ["SECRET-second"])
            expired.add(count := len(forms))
            caller.assert_holds(caller.open("a").cache.id, IDS)
            assert len(forms) == count + 1
    assert "SECRET" not in output + caller.server.output + capfd.readouterr().out


def test_an_absent_store_fails_only_the_calls_that_need_it(bucket, proxy):
    with using(bucket) as other:
        other.save_new("a", IDS)
    proxy.answer = lambda request: None
    with using(bucket, "--s3-timeout-seconds=0.3", *WITH_METRICS, through=proxy) as caller:
        assert "until it answers" in caller.server.output
        proxy.answer = proxy.forward
        eventually(lambda: succeeds(lambda: caller.open_prefix(IDS)))
        unread = caller.open("a").cache.id

        released = threading.Event()
        proxy.answer = lambda request: released.wait() and None
        calls = [
            lambda: caller.assert_holds(unread, IDS),
            lambda: caller.save_new("b", IDS),
            lambda: caller.open("a"),
            lambda: caller.open_prefix(IDS[:70]),
            lambda: caller.delete("a"),
            caller.names,
        ]
        with ThreadPoolExecutor(len(calls)) as pool:
            waiting = [pool.submit(succeeds, call) for call in calls]
            caller.assert_holds(caller.make(IDS), IDS)
            assert metrics(caller.server)["contexts"] == 1
            assert [call.result() for call in waiting] == [False] * len(calls)
        assert metrics(caller.server)['s3_requests_total{result="failed"}'] > 0

        proxy.answer = proxy.forward
        released.set()
        eventually(lambda: succeeds(lambda: caller.assert_holds(unread, IDS)))
        assert caller.open_prefix(IDS[:70]).length == 70
        assert metrics(caller.server)["damaged_contexts"] == 0


@pytest.mark.parametrize("fault", ["throttled", "reply lost", "reply cut", "error after 200"])
def test_each_request_may_fail_once(bucket, proxy, fault):
    failed = set()

    def answer(request):
        key = (request.method, request.path, request.body, request.headers.get("range"))
        if key in failed or (fault == "error after 200" and not request.commits):
            failed.discard(key)
            return proxy.forward(request)
        failed.add(key)
        if fault in ["throttled", "error after 200"]:
            return error(503, "SlowDown") if fault == "throttled" else error(200, "InternalError")
        reply = proxy.forward(request)
        reply.cut = True
        return reply if fault == "reply cut" else None

    proxy.answer = answer
    with using(bucket, through=proxy) as caller:
        caller.save_new("a", IDS[:5])
        with refused("ALREADY_EXISTS"):
            caller.save_new("a", IDS)
        caller.save_new("a", IDS, replace=True)
        caller.assert_holds(caller.open_prefix(IDS).cache.id, IDS)
        caller.delete("a")
        assert caller.names() == []


def test_a_busy_store_has_the_whole_time_out_for_its_answer(bucket, proxy):
    with using(bucket, "--s3-timeout-seconds=7", through=proxy) as caller:
        proxy.answer = lambda request: time.sleep(3.5 * request.commits) or proxy.forward(request)
        caller.save_new("a", IDS)
    assert sum(request.commits for request in proxy.seen) == 1


def test_large_objects_go_in_parts_and_come_in_ranges(bucket, proxy):
    k, v = np.random.default_rng(0).standard_normal((2, 2304, 8, 128), np.float32)
    state = np.random.default_rng(1).bytes(9 << 20)
    with using(bucket, through=proxy) as caller, attnd.Client(caller.server.address) as client:
        with client.cache() as cache:
            cache.append(k, v)
            cache.save("a")
            before = cache.export()
        caller.save(caller.make(IDS), "b", client_state=state)
    with using(bucket, through=proxy) as caller, attnd.Client(caller.server.address) as client:
        with client.open("a") as cache:
            np.testing.assert_equal(cache.export(), before)
        any_size = [("grpc.max_receive_message_length", -1)]
        with grpc.insecure_channel(caller.server.address, any_size) as channel:
            assert Caller(caller.server, channel).open("b").client_state == state
    parts = [r for r in proxy.seen if "partNumber" in r.path and "/blobs/" in r.path]
    assert sorted(len(part.body) >> 20 for part in parts) == [2, 8, 8]
    ranges = [r.headers["range"][6:].split("-") for r in proxy.seen if "range" in r.headers]
    assert max(int(last) - int(first) + 1 for first, last in ranges) == 4 << 20


def test_a_new_replica_prepares_as_much_of_its_pool_as_the_contexts_need(bucket):
    def resident_mib(server):
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"RssAnon:\s*(\d+) kB", status)[1]) >> 10

    k = np.ones((2048, 8, 128), np.float32)
    with Server("--data", bucket.url, env=bucket.env, device="cpu") as first:
        empty = resident_mib(first)
        with attnd.Client(first.address) as client, client.cache() as cache:
            for layer in range(2):
                cache.append(k, k, layer=layer)
            cache.save("a")
    with Server("--data", bucket.url, env=bucket.env, device="cpu") as second:
        assert 24 < resident_mib(second) - empty < 64


def test_a_server_that_was_taken_for_gone_cannot_commit(bucket, proxy):
    is_cut_off, released = threading.Event(), threading.Event()

    def answer(request):
        if request.commits:
            is_cut_off.set()
        if is_cut_off.is_set():
            released.wait()
        return proxy.forward(request)

    flags = ["--s3-lease-seconds=2", "--s3-timeout-seconds=600"]
    with using(bucket) as other:
        other.save_new("a", IDS[:70])
    blobs = bucket.objects("blobs/")
    proxy.answer = answer
    with using(bucket, *flags, through=proxy) as slow, ThreadPoolExecutor(1) as pool:
        try:
            cache = slow.make(IDS)
            saving = pool.submit(slow.save, cache, "a", replace=True)
            assert is_cut_off.wait(60)
            assert bucket.objects("blobs/") != blobs
            with Proxy(proxy.target) as blind:
                # Or it would also abort the upload for its age, which is too late to rely on.
                none = Reply(200, b"<ListMultipartUploadsResult></ListMultipartUploadsResult>")
                blind.answer = lambda r: none if "&uploads" in r.path else blind.forward(r)
                with using(bucket, *flags, through=blind):
                    eventually(lambda: bucket.objects("blobs/") == blobs)
        finally:
            released.set()
        with refused("UNAVAILABLE"):
            saving.result()
        slow.assert_holds(slow.open("a").cache.id, IDS[:70])
        eventually(lambda: succeeds(lambda: slow.save(cache, "a", replace=True)))
    with using(bucket) as other:
        other.assert_holds(other.open("a").cache.id, IDS)


def test_a_delete_that_arrives_late_spares_the_next_context_of_its_name(bucket, proxy):
    with using(bucket, through=proxy) as caller:
        caller.save_new("a", IDS[:5])
        caller.delete("a")
        caller.save_new("a", IDS)
        (delete,) = (r for r in proxy.seen if r.method == "DELETE" and "/contexts/" in r.path)
        proxy.forward(delete)
        assert caller.open("a").length == len(IDS)


def test_more_objects_than_a_listing_has_at_once(bucket, tmp_path):
    """They are copied from a folder, which is quicker than saving them and shows that one can."""
    count = 1050
    with calling("--data", tmp_path) as caller, ThreadPoolExecutor(4) as pool:

        def save(i):
            cache = caller("OpenCache").id
            caller.write(cache, 0, k=rows([i], 0, 3), v=rows([i], 0, 2))
            caller.save(cache, f"{i:04}", model="m", tokens=[i])
            caller.close(cache)

        list(pool.map(save, range(count)))
        files = [path for folder in ["blobs", "contexts"] for path in (tmp_path / folder).iterdir()]
        keys = [str(path.relative_to(tmp_path)) for path in files]
        list(pool.map(bucket.write, keys, [path.read_bytes() for path in files]))
    orphan = f"blobs/{'f' * 32}-{'f' * 32}"
    for key in [orphan, "blobs/not-ours"]:
        bucket.write(key, b"x")

    with using(bucket) as caller, attnd.Client(caller.server.address) as client:
        eventually(lambda: not bucket.objects(orphan))
        assert bucket.objects("blobs/") + bucket.objects("contexts/") == sorted(
            [*keys, "blobs/not-ours"]
        )
        with using(bucket) as other:
            other.delete("0007")
            other.save_new("new", [count])
        names = [f"{i:04}" for i in range(count) if i != 7]
        assert [context.name for context in client.contexts()] == [*names, "new"]
        for i in range(0, count + 1, 50):
            assert caller.open_prefix([i, 0]).length == 1
