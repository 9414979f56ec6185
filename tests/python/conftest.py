import os

import grpc
import pytest
from bucket import seaweed, start_seaweed_early, starting_seaweed  # noqa: F401
from drop_in_support import registered  # noqa: F401
from relay import Relay
from support import Server, cache_use, eventually, stub_server

import attnd
from attnd import _drop_in

# Most tests are about what a server answers, so their clients send each call once, and take no
# settings from whoever runs them. Nor does a server take their bucket or their keys.
for name in [name for name in os.environ if name.startswith(("ATTND_CLIENT_", "AWS_"))]:
    del os.environ[name]
os.environ["ATTND_CLIENT_ATTEMPTS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_data(tmp_path_factory):
    """No server's default --data is in the home folder of whoever runs the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.delenv("ATTND_DATA", raising=False)
        yield


@pytest.fixture(scope="session")
def server():
    with Server() as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    with attnd.Client(server.address) as client:
        yield client


@pytest.fixture(scope="session")
def other_client():
    """Of a second server."""
    with Server() as server, attnd.Client(server.address) as client:
        yield client


@pytest.fixture
def cache(client):
    with client.cache() as cache:
        yield cache


@pytest.fixture
def leaves_no_cache(client, other_client):
    before = cache_use(client), cache_use(other_client)
    yield
    eventually(lambda: (cache_use(client), cache_use(other_client)) == before)


@pytest.fixture
def leaves_no_context(client, leaves_no_cache):
    yield
    for context in client.contexts():
        client.delete(context.name)


@pytest.fixture
def relay(server):
    # A drop-in's client of an earlier relay on the same port would be waiting to reconnect.
    _drop_in._client_of.cache_clear()
    with Relay(server.address) as relay:
        yield relay


@pytest.fixture
def spied(server):
    """A client of the real server, and a list of the (method, messages) that it sends."""
    sent = []

    def forward(path, messages, context):
        messages = list(messages)
        sent.append((path.rpartition("/")[2], messages))
        yield from channel.stream_stream(path)(iter(messages))

    with (
        grpc.insecure_channel(server.address) as channel,
        stub_server(forward) as address,
        attnd.Client(address) as client,
    ):
        yield client, sent
