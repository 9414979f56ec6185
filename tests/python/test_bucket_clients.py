"""The Python clients' tests of saved contexts, on a server that keeps them in a bucket."""

import pytest
from support import Server
from test_contexts import (  # noqa: F401
    filled,
    pytestmark,
    test_a_context_opens_with_all_of_its_cache,
    test_a_prefix_can_leave_tokens_and_a_miss_gives_an_empty_cache,
    test_awaited_calls,
    test_lost_calls_are_repeated_without_a_conflict,
    test_names_are_text_and_conflicts_have_their_own_errors,
    test_the_longest_prefix_is_opened,
)

import attnd


@pytest.fixture(scope="module")
def server(seaweed):
    bucket = seaweed.bucket()
    with Server("--data", bucket.url, env=bucket.env) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with attnd.Client(server.address) as client:
        yield client
