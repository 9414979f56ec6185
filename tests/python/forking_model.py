"""A program that fills a cache and then forks, as a server with a preloaded prompt does."""

import copy
import multiprocessing

import pytest
import torch
from drop_in_support import Twins, ids

import attnd


def in_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    return child


def ended_well(child):
    child.join()
    assert child.exitcode == 0


def steps_and_closes():
    with twins:
        twins.step(ids(2))
        twins.step(ids(1))


def steps_a_copy():
    twins.cache = copy.deepcopy(twins.cache)
    steps_and_closes()


def is_too_late():
    parent_has_stepped.wait()
    with pytest.raises(attnd.FailedPrecondition, match="has changed the cache since"):
        twins.step(ids(1))


torch.set_num_threads(1)
torch.set_grad_enabled(False)
attnd.transformers.register()
parent_has_stepped = multiprocessing.get_context("fork").Event()
with Twins("qwen3_next") as twins:
    twins.step(ids(6))
    for child in [in_child(x) for x in (steps_and_closes, steps_a_copy, twins.cache.close)]:
        ended_well(child)
    child = in_child(is_too_late)
    twins.step(ids(3))
    parent_has_stepped.set()
    ended_well(child)
    twins.step(ids(1))
