"""Answers questions about a long document, which is read once and then saved.

A worker process for each question goes on from the saved context, so they share its keys and
values, and the next run reads nothing. For comparison, they then answer with caches of their own.
Needs attnd[transformers], which downloads the model.
"""

import argparse
import hashlib
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from transformers.utils.logging import tqdm

import attnd.transformers
from attnd.transformers import Cache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is a code block in Python?",
    "Which exception is raised when a name is not found?",
    "What does the global statement do?",
]


class Answer(NamedTuple):
    text: str
    seconds_to_first_token: float
    cache_bytes: int


def encode(*turns: tuple[str, str]) -> Any:
    """The document, and then any turns, as the model's tokens."""
    messages = [{"role": role, "content": text} for role, text in (("system", document), *turns)]
    template = {"add_generation_prompt": bool(turns), "return_tensors": "pt"}
    return tokenizer.apply_chat_template(messages, **template).input_ids


def read_document(tokens: Any) -> None:
    with Cache(model.config) as cache, tqdm(total=tokens.shape[1], unit=" tokens") as bar:
        for piece in tokens.split(256, dim=1):
            model(piece, cache=cache, logits_to_keep=1)
            bar.update(piece.shape[1])
        cache.save(name, model=MODEL, tokens=tokens, replace=True)


def answer_from_server(question: str) -> Answer:
    began, prompt = time.perf_counter(), encode(("user", question))
    with Cache.open_prefix(model.config, prompt, model=MODEL) as cache:
        text, first = generate(prompt, cache)
        held = sum(device.cache_bytes_used for device in client.info().devices)
    return Answer(text, first - began, held)


def answer_locally(question: str) -> Answer:
    model.set_attn_implementation("sdpa")
    began, prompt = time.perf_counter(), encode(("user", question))
    cache: Any = transformers.DynamicCache(config=model.config)
    text, first = generate(prompt, cache)
    return Answer(text, first - began, sum(x.keys.nbytes + x.values.nbytes for x in cache.layers))


def generate(prompt: torch.Tensor, cache: transformers.Cache) -> tuple[str, float]:
    """The answer, and when its first token came. generate() skips what the cache holds."""
    times = []

    def note_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    options = {"max_new_tokens": arguments.answer_tokens, "logits_processor": [note_time]}
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), cache=cache, **options)
    return tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True), times[0]


def at_once(work: Callable[[Any], Any], jobs: list[Any]) -> list[Any]:
    """Forks a process for each job. They share the cores, and this file's model and client."""
    threads = max(len(os.sched_getaffinity(0)) // len(jobs), 1)
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(len(jobs), fork, torch.set_num_threads, (threads,)) as workers:
        return list(workers.map(work, jobs))


def report(title: str, answers: list[Answer], memory: int) -> None:
    slowest = max(answer.seconds_to_first_token for answer in answers)
    print(f"\n{title}: first tokens within {slowest:.2f} s, {memory / 1e6:.0f} MB of cache")
    for question, answer in zip(questions, answers, strict=True):
        print(f"  {question} -> {answer.text!r}", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("questions", nargs="*", default=QUESTIONS)
parser.add_argument("--document", type=Path, help="default: a chapter of Python's manual")
parser.add_argument("--answer-tokens", type=int, default=40)
parser.add_argument("--server", default="attnd", help="the server's program")
parser.add_argument("--no-local", action="store_true", help="leave out the comparison")
arguments = parser.parse_args()
questions = arguments.questions
document = arguments.document.read_text() if arguments.document else topics["execmodel"]

# PyTorch's threads do not survive a fork, so only the workers have any.
torch.set_num_threads(1)
torch.set_grad_enabled(False)
tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
shared = encode()
if (length := shared.shape[1]) > (room := model.config.max_position_embeddings):
    parser.error(f"the document has {length} tokens, but {MODEL} reads {room} at most")
name = "chat " + hashlib.sha256(f"{MODEL} {document}".encode()).hexdigest()[:16]

with attnd.serve(executable=arguments.server) as client:
    attnd.transformers.register(client.address)
    model.set_attn_implementation("attnd")
    if any(context.name == name for context in client.contexts()):
        print(f"The document's {length} tokens are already saved as {name!r}.", flush=True)
    else:
        print(f"Reading the document's {length} tokens, to save them as {name!r}.", flush=True)
        at_once(read_document, [shared])
    answers = at_once(answer_from_server, questions)
    # Each has seen all that the server held, so the most counts.
    report("With attnd", answers, max(answer.cache_bytes for answer in answers))

if not arguments.no_local:
    answers = at_once(answer_locally, questions)
    report("With local caches", answers, sum(answer.cache_bytes for answer in answers))
