"""Saved contexts on the real server, seen through plain gRPC."""

import hashlib
import re
import resource
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from bucket import Folder
from raw_contexts import STATE_LAYER, allowing, calling, refused
from support import eventually, run, server_binary
from wire import WITH_METRICS, metrics, scrape

from attnd.v1 import cache_pb2

IDS = list(range(150))


@pytest.fixture(scope="module", params=["folder", "bucket"])
def new_place(request, tmp_path_factory):
    if request.param == "bucket":
        return request.getfixturevalue("seaweed").bucket
    return lambda: Folder(tmp_path_factory.mktemp("saved") / "data")


@pytest.fixture
def place(new_place):
    return new_place()


def using(place, *flags):
    # A bucket is swept five times in a lease.
    flags = ["--s3-lease-seconds=8", "--hand-over-seconds=0", *flags]
    return calling("--data", place.url, *flags, env=place.env)


@pytest.fixture(scope="module")
def data(new_place):
    return new_place()


@pytest.fixture(scope="module")
def first(data):
    with using(data, *WITH_METRICS) as caller:
        yield caller


@pytest.fixture
def one(first):
    yield first
    for name in first.names():
        first.delete(name)


def used_bytes(caller):
    return caller("Info").devices[0].cache_bytes_used


def test_a_context_outlives_sigkill_and_its_readers_share_pages(place):
    with using(place) as old:
        cache = old.make(IDS, hybrid=True, keep_layers=[1], keep_tokens=[70])
        fields = {"model": "m", "tokens": IDS, "metadata": b"\0\xff", "client_state": b"s" * 2**20}
        saved = old.save(cache, "manual", change=4, **fields)
        taken = used_bytes(old)
        old.server.process.kill()
    assert (saved.length, saved.metadata, saved.whole_only) == (150, b"\0\xff", True)
    assert saved.bytes == 8 * 4096 + 120 + 2**20
    assert saved.saved_at == pytest.approx(time.time(), abs=600)
    with using(place) as new:
        assert list(new("ListContexts").contexts) == [saved]
        assert new.save(cache, "manual", change=4, **fields) == saved
        for opened in [new.open("manual"), new.open_prefix([*IDS, 1])]:
            assert (opened.context, opened.length) == (saved, 150)
            assert opened.client_state == fields["client_state"]
            assert (opened.cache.keep_layers, opened.cache.keep_tokens) == ([1], [70])
            new.assert_holds(opened.cache.id, IDS)
            assert used_bytes(new) == taken


def test_caches_go_their_own_ways_and_leave_the_context_unchanged(one):
    cache = one.make(IDS)
    one.save(cache, "a", model="m", tokens=IDS)
    # Into the middle of a page that only this cache has in memory.
    truncation = cache_pb2.Caches(ids=cache, changes=[4])
    one("TruncateCache", cache_pb2.TruncateCacheRequest(caches=truncation, lengths=[70]))
    one.append(cache, [900, 901])
    cut = one.open_prefix([*IDS[:100], 800]).cache.id
    one.append(cut, [800])
    one.assert_holds(cache, [*IDS[:70], 900, 901])
    one.assert_holds(cut, [*IDS[:100], 800])
    one.assert_holds(one.open("a").cache.id, IDS)


def test_what_matches(one):
    one.save_new("hybrid", IDS[:100], hybrid=True)
    assert one.open_prefix([*IDS[:60], 0, 0]).length == 0
    assert one.open_prefix(IDS).length == one.open_prefix(IDS[:100]).length == 100
    assert one.open_prefix(IDS[:100], leave_tokens=1).length == 0
    one.save_new("whole", IDS[:120], whole_only=True)
    assert one.open_prefix(IDS[:119]).context.name == "hybrid"
    assert one.open_prefix(IDS).context.name == "whole"
    missed = one.open_prefix(IDS, model="n", keep_layers=[3], keep_tokens=[9])
    assert (missed.length, missed.HasField("context"), missed.cache.layers) == (0, False, [])
    assert missed.cache.keep_tokens == [9]


def test_names_are_text_and_reach_no_path_or_label(one, data):
    names = sorted(["../x", "a/b", "A", "a", ".", "/", "\0", "é", "e\u0301", "x" * 256, '"}\n'])
    for length, name in enumerate(names, 1):
        one.save_new(name, IDS[:length])
    assert one.names() == names
    assert [one.open(name).length for name in names] == list(range(1, len(names) + 1))
    assert len(data.objects("contexts/")) == len(names)
    for key in data.objects():
        assert re.fullmatch("[a-z]+/[0-9a-f]{32}-[0-9a-f]{32}|run/[0-9a-z.-]+", key)
    assert "a/b" not in scrape(one.server)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"name": ""}, "name is empty"),
        ({"name": "é" * 129}, "name has 258 bytes"),
        ({"tokens": IDS}, "model is empty"),
        ({"model": "m" * 257}, "model has 257"),
        ({"model": "m", "tokens": [*IDS, 0]}, "151 ids, but layer 0 of the cache has taken in 150"),
        ({"metadata": bytes(65537)}, "limit of 65536"),
        ({"cache": b"short"}, "id has 5 bytes"),
    ],
)
def test_a_bad_save_is_refused_by_name(one, fields, words):
    with refused("INVALID_ARGUMENT", words):
        one.save(**{"cache": one.make(IDS), "name": "a"} | fields)
    assert one.names() == []


def test_tokens_without_layers_need_a_client_state(one):
    empty = one("OpenCache").id
    with refused("INVALID_ARGUMENT", "the cache is empty"):
        one.save(empty, "a", model="m", tokens=IDS)
    one.save(empty, "a", model="m", tokens=IDS, client_state=b"mamba", whole_only=True)
    assert one.open_prefix([*IDS, 0]).client_state == b"mamba"


def test_names_in_use_and_unknown(one):
    one.save_new("a", IDS)
    with refused("ALREADY_EXISTS", '"a"'):
        one.save_new("a", IDS)
    one.delete("a")
    for use in [one.open, one.delete]:
        with refused("NOT_FOUND", '"a"'):
            use("a")


def test_two_servers_share_a_place_and_sweep_it(one, data):
    with using(data) as other:
        other.save_new("a", IDS)
        cache = one.open("a").cache.id
        eventually(lambda: one.open_prefix(IDS[:1]).length == 1)
        other.save_new("a", [7], replace=True)
        assert one.open("a").length == 1
        other.delete("a")
    assert one.names() == []
    one.assert_holds(cache, IDS)


def test_of_two_servers_that_save_one_name_one_wins(one, data):
    def wins(caller, name, ids):
        with allowing("ALREADY_EXISTS"):
            return caller.save_new(name, ids).length

    with using(data) as other, ThreadPoolExecutor(2) as pool:
        for name in "abcdefgh":
            lengths = pool.map(wins, [one, other], [name] * 2, [IDS[:1], IDS[:2]])
            (length,) = filter(None, lengths)
            for caller in [one, other]:
                caller.assert_holds(caller.open(name).cache.id, IDS[:length])


def test_deleting_gives_the_disk_back_once_the_caches_are_closed(place):
    with using(place) as caller:
        caller.save_new("a", IDS)
        cache = caller.open("a").cache.id
        caller.delete("a")
        caller.assert_holds(cache, IDS)
        caller.close(cache)
        eventually(lambda: not place.objects("blobs/"))
    assert place.objects() == []


def test_callers_who_take_turns_load_a_context_once(place):
    with using(place) as caller:
        caller.save_new("a", IDS)
    with using(place, *WITH_METRICS) as caller:
        reads = []
        for _ in range(2):
            cache = caller.open("a").cache.id
            caller.assert_holds(cache, IDS)
            caller.close(cache)
            reads.append(metrics(caller.server)["context_read_bytes_total"])
        assert reads[1] == reads[0] > 0


def test_damage_is_data_loss_for_that_context_alone_and_can_be_mended(place):
    with using(place) as caller:
        caller.save_new("a", IDS)
        blob = max(place.objects("blobs/"), key=lambda key: len(place.read(key)))
        caller.save_new("b", IDS[:30])
        damaged = bytearray(place.read(blob))
        damaged[5000] ^= 1
        place.write(blob, damaged)
    with using(place, *WITH_METRICS) as caller:
        with refused("DATA_LOSS", "checksum"):
            caller.assert_holds(caller.open("a").cache.id, IDS)
        with refused("DATA_LOSS", '"a"'):
            caller.open("a")
        assert metrics(caller.server)["damaged_contexts"] == 1
        caller.assert_holds(caller.open_prefix(IDS).cache.id, IDS[:30])
        caller.save_new("a", IDS, replace=True)
        caller.assert_holds(caller.open_prefix(IDS).cache.id, IDS)


def test_a_save_that_runs_out_of_room_leaves_the_old_context_whole(tmp_path):
    with calling("--data", tmp_path) as caller:
        caller.save_new("a", IDS)
        resource.prlimit(caller.server.process.pid, resource.RLIMIT_FSIZE, (30_000, 30_000))
        with refused("RESOURCE_EXHAUSTED", "--data"):
            caller.save_new("a", IDS * 3, replace=True)
        caller.assert_holds(caller.open("a").cache.id, IDS)
        assert list(tmp_path.glob("run/*.put.*")) == []


def test_owners_keep_their_contexts_when_the_token_file_changes(place, tmp_path):
    tokens = tmp_path / "tokens"
    flags = ["--token-file", tokens, "--max-contexts-per-caller=1"]
    tokens.write_text("ann: old\nbob: bobs\nbare\nplain\n")
    with using(place, *flags) as caller:
        for length, token in enumerate(["old", "bobs", "bare", "plain"], 1):
            owner = caller.showing(token)
            assert (owner.names(), owner.open_prefix(IDS).length) == ([], 0)
            for use in [owner.open, owner.delete]:
                with refused("NOT_FOUND"):
                    use("mine")
            owner.save_new("mine", IDS[:length])
        with refused("RESOURCE_EXHAUSTED", "--max-contexts-per-caller"):
            owner.save_new("more", IDS)
        with refused("PERMISSION_DENIED"):
            caller.showing("old").save(owner.make(IDS), "mine", replace=True)
    named = "token-" + hashlib.sha256(b"plain").hexdigest()[:32]
    tokens.write_text(f"{named}: renewed\nbare\nbob:\tbobs\nann: new\nann: newer\n")
    with using(place, *flags) as caller:
        for token, length in {"new": 1, "newer": 1, "bobs": 2, "bare": 3, "renewed": 4}.items():
            assert caller.showing(token).open("mine").length == length
        caller.showing("newer").close(caller.showing("new").make(IDS))


def test_info_states_the_tiers_and_each_owners_share_of_them(tmp_path):
    (tmp_path / "tokens").write_text("ann: a\nbob: b\n")
    sizes = ["--cache-memory=16MiB", "--spill-memory=8MiB", "--spill-disk=40MiB"]
    with calling("--token-file", tmp_path / "tokens", "--spill-folder", tmp_path, *sizes) as caller:
        info = caller.showing("a")("Info")
    assert (info.tiers.spill_memory_bytes, info.tiers.spill_disk_bytes) == (8 << 20, 40 << 20)
    assert 16 << 20 < info.limits.cache_bytes_per_caller <= 48 << 20


def test_an_open_port_without_tokens_refuses_contexts_unless_they_are_public(tmp_path):
    with calling("--data", tmp_path, listen="0.0.0.0:0") as caller:
        for method in ["SaveContext", "OpenContext", "OpenPrefix", "ListContexts", "DeleteContext"]:
            with refused("PERMISSION_DENIED", "--public-contexts"):
                caller(method)
        assert caller("Info").limits.contexts_per_caller == 0
    with calling("--data", tmp_path, "--public-contexts", listen="0.0.0.0:0") as caller:
        assert caller.save_new("a", IDS).length == 150


@pytest.mark.parametrize(
    ("xdg", "expected"), [("{}/xdg", "xdg/attnd"), ("relative", "home/.local/share/attnd")]
)
def test_the_default_folder_is_private_and_made_at_the_first_save(
    tmp_path, monkeypatch, xdg, expected
):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_DATA_HOME", xdg.format(tmp_path))
    with calling() as caller:
        assert (caller.names(), caller.open_prefix(IDS).length) == ([], 0)
        assert not (tmp_path / expected).exists()
        caller.save_new("a", IDS)
        assert caller("Info").limits.saved_bytes_per_caller == shutil.disk_usage(tmp_path)[0] // 2
    for path in [tmp_path / expected, *(tmp_path / expected).rglob("*")]:
        assert path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("place", ["none", "{}/file/data"])
def test_with_nowhere_to_write_a_save_says_so(tmp_path, place):
    (tmp_path / "file").touch()
    with calling("--data", place.format(tmp_path)) as caller:
        with refused("FAILED_PRECONDITION", "--data"):
            caller.save_new("a", IDS)
        assert (caller.names(), caller.open_prefix(IDS).length) == ([], 0)


def test_a_url_is_not_taken_for_a_folder():
    done = run(server_binary(), "--device=cpu", "--listen=127.0.0.1:0", "--data=gs://bucket/x")
    assert done.returncode == 1
    assert "--data must be a folder" in done.stdout


def test_a_draining_server_saves_but_opens_nothing(place):
    with using(place, "--drain-seconds=600") as caller:
        cache = caller.make(IDS)
        caller.server.process.terminate()
        eventually(lambda: caller.describe(cache).draining)
        assert caller.save(cache, "a").length == 150
        with refused("UNAVAILABLE"):
            caller.open("a")
        caller.close(cache)
        assert caller.server.process.wait(timeout=30) == 0


def test_metrics_count_hits_and_bytes(place):
    with using(place, *WITH_METRICS) as caller:
        caller.save_new("a", IDS)
        caller.assert_holds(caller.open("a").cache.id, IDS)
        caller.open_prefix([*IDS[:100], 0])
        caller.open_prefix([5, 5])
        now = metrics(caller.server)
    on_disk = sum(
        len(place.read(key)) for key in place.objects("blobs/") + place.objects("contexts/")
    )
    expected = {
        "contexts": 1,
        "saved_bytes": on_disk,
        "context_written_bytes_total": on_disk,
        # Each layer's unfinished page. The others are still in memory.
        "context_read_bytes_total": 3 * 4096,
        'context_opens_total{by="name",result="hit"}': 1,
        'context_opens_total{by="name",result="miss"}': 0,
        'context_opens_total{by="prefix",result="hit"}': 1,
        'context_opens_total{by="prefix",result="miss"}': 1,
        'prefix_tokens_total{result="hit"}': 100,
        'prefix_tokens_total{result="miss"}': 3,
    }
    assert {name: now[name] for name in expected} == expected


def test_contexts_in_format_1_still_open(place, tmp_path):
    """Never write the sample again: it stands for the contexts that users have."""
    sample = Folder(Path(__file__).with_name("contexts-version-1"))
    for key in sample.objects():
        place.write(key, sample.read(key))
    (tmp_path / "tokens").write_text("ann: any\n")
    with using(place, "--token-file", tmp_path / "tokens") as caller:
        ann = caller.showing("any")
        assert ann.names() == ["fork/é", "hybrid", "prompt"]
        ann.assert_holds(ann.open("prompt").cache.id, IDS[:64])
        ann.assert_holds(ann.open_prefix(IDS).cache.id, IDS[:70])
        hybrid = ann.open_prefix(IDS[10:], model="n")
        ann.assert_holds(hybrid.cache.id, IDS[10:30])
        assert [layer.first_kept for layer in hybrid.cache.layers] == [0, 15, 0, 0]
        assert hybrid.cache.layers[3].layer == STATE_LAYER
        assert (hybrid.cache.keep_layers, hybrid.cache.keep_tokens) == ([1], [5])
        assert (hybrid.context.metadata, hybrid.client_state) == (b"notes", b"states")
