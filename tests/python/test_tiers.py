"""The real server's pool and spill tiers, at the sizes of real pages and states."""

import contextlib
import re
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from support import NO_SPILL, Server, run, server_binary

import attnd

MIB = 1 << 20


def page(seed):
    """128 KiB, as keys and values."""
    return np.random.default_rng(seed).standard_normal((2, 64, 4, 64), np.float32)


def start_state(cache, layer):
    """2 MiB."""
    x = np.full((1, 32, 128), 0.125, np.float32)
    cache.gated_delta(x, x, x, None, None, layer=layer)


def metric(server, series):
    address = re.search(r"metrics on (\S+)", server.output)[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}/metrics") as reply:
        return float(re.search(rf"^attnd_{series} (\S+)", reply.read().decode(), re.M)[1])


def test_nine_tenths_of_a_fragmented_pool_can_be_used_again():
    k, v = page(0)
    with (
        Server("--cache-memory", "256MiB", *NO_SPILL) as server,
        attnd.Client(server.address) as client,
    ):
        caches = [client.cache() for _ in range(8)]
        q = np.ones((8, 1, 4, 64), np.float32)
        for cache in caches:
            start_state(cache, layer=1)
        # Each call gives every cache one page, which it computes with as little as it can.
        with contextlib.suppress(attnd.ResourceExhausted):
            while True:
                client.attention(q, k[None], v[None], layout="blhd", caches=caches, window=(0, 0))
        assert client.info().devices[0].cache_bytes_used == 256 * MIB
        kept = caches.pop(3)
        before = kept.attention(q[0])
        for cache in caches:
            cache.close()
        with client.cache() as states:
            for layer in range(111):
                start_state(states, layer)
            assert client.info().devices[0].cache_bytes_used == 254 * MIB
            np.testing.assert_array_equal(kept.attention(q[0]), before)


def test_pages_pass_through_every_tier_and_no_file_outlives_a_killed_server(tmp_path):
    sizes = ["--cache-memory=1MiB", "--spill-memory=1MiB", "--spill-disk=8MiB"]
    with (
        Server(*sizes, f"--spill-folder={tmp_path}", "--metrics-listen=127.0.0.1:0") as server,
        attnd.Client(server.address) as client,
        client.cache() as cache,
    ):
        for layer in range(40):
            cache.append(*page(layer), layer=layer)
        assert metric(server, r"cache_unsaved_bytes\S+") == 5 * MIB
        assert 0 < metric(server, r'spill_used_bytes\S+tier="memory"}') <= MIB
        assert 3 * MIB <= metric(server, r'spill_used_bytes\S+tier="disk"}') < 5 * MIB
        exported = cache.export()
        for layer in range(40):
            np.testing.assert_array_equal([exported[f"{x}.{layer}"] for x in "kv"], page(layer))
        assert metric(server, r'page_moved_bytes_total\S+direction="in"}') >= 4 * MIB
        assert metric(server, r'page_lookups_total\S+result="miss"}') > 0
        assert metric(server, r"page_wait_seconds_total\S+") > 0
        files = Path(f"/proc/{server.process.pid}/fd").iterdir()
        assert any(str(tmp_path) in str(file.resolve()) for file in files)
        cache.close()
        server.process.kill()
        server.process.wait()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("folder", ["/proc", "/dev/shm"])
def test_by_default_nothing_spills_to_a_folder_that_is_read_only_or_memory(folder):
    with Server(f"--spill-folder={folder}", "--metrics-listen=127.0.0.1:0", device="cpu") as server:
        assert "no page will spill to disk" in server.output
        assert metric(server, r'spill_limit_bytes\S+tier="disk"}') == 0
        assert metric(server, r'spill_limit_bytes\S+tier="memory"}') == 0


def test_a_spill_disk_that_cannot_be_written_stops_the_start():
    result = run(server_binary(), "--spill-disk=1GiB", "--spill-folder=/proc")
    assert result.returncode == 1
    assert "--spill-folder" in result.stdout
