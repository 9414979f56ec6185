"""attnd-load and its baselines, run as a user would."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from html.parser import HTMLParser

import grpc
import pytest
from manual import example
from support import DEVICE, ROOT, Server, cache_use, program, run, stub_server
from wire import WITH_METRICS, metrics

import attnd

BRIEFLY = ["--seconds", "0.3", "--warm-up", "0"]
TINY = {"length": 4, "head_size": 8}


def load(address, *flags):
    return run(program("attnd-load"), "--address", address, *flags)


@pytest.fixture
def measure(tmp_path):
    def measure(address, *flags, status=0):
        done = load(address, *BRIEFLY, "--json", tmp_path / "report.json", *flags)
        assert done.returncode == status, done.stdout
        return json.loads((tmp_path / "report.json").read_text()), done.stdout

    return measure


@pytest.fixture
def workload(tmp_path):
    def workload(*kinds):
        path = tmp_path / "workload.json"
        path.write_text(json.dumps({"requests": kinds}))
        return "--workload", path

    return workload


@pytest.fixture
def echo():
    with subprocess.Popen([program("echo_server")], stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().split()[-1]
        server.kill()


@pytest.mark.parametrize(
    "preset", ["small", "encoder", "prefill", "ragged", "decode", "softmax", "gated-delta", "mix"]
)
def test_every_preset_gets_right_replies(server, measure, leaves_no_cache, preset):
    flags = ["--preset", preset, "--length", "8,40", "--concurrency", "2", "--verify"]
    report, text = measure(server.address, *flags)
    total = report["runs"][0]["total"]
    assert total["verified"] == total["succeeded"] > 0
    assert (total["failures"], total["mismatches"]) == ([], 0)
    assert sum(size["requests"] for size in total["batch_sizes"]) == total["succeeded"]
    assert "agree with the reference" in text


def test_a_chat_holds_more_than_the_pool_and_leaves_nothing(measure, tmp_path):
    flags = ["--cache-memory", "32MiB", "--data", tmp_path / "data", *WITH_METRICS]
    with Server(*flags) as server, attnd.Client(server.address) as client:
        chat = ["--preset", "chat", "--length", "128", "--concurrency", "2", "--verify"]
        total = measure(server.address, *chat)[0]["runs"][0]["total"]
        assert total["verified"] == total["succeeded"] > 0
        assert (total["failures"], total["mismatches"]) == ([], 0)
        assert (client.contexts(), cache_use(client)[0]) == ([], 0)
        counted = metrics(server)
    # 1.25 times the pool, in histories of 512 KiB.
    assert counted['context_opens_total{by="prefix",result="hit"}'] == 80
    assert any(n for name, n in counted.items() if re.match("page_moved.*out", name))


def test_chat_users_take_turns(measure, workload, relay):
    chat = TINY | {"operation": "chat", "users": 3, "prompt_length": 5, "turn_steps": 2}
    measure(relay.address, *workload(chat), "--concurrency", "1", "--verify")
    # After each user's first step, which comes before the run.
    users = [call.attention.caches.ids for call in relay.calls if call.HasField("attention")][3:]
    assert users[0] == users[1] != users[2] == users[3] != users[4]


def test_wrong_replies_fail_only_a_run_that_verifies(echo, measure):
    measure(echo)
    report, text = measure(echo, "--verify", status=2)
    total = report["runs"][0]["total"]
    assert total["mismatches"] == total["verified"] > 0
    assert "MISMATCH" in text


def test_json_alone_goes_to_standard_output(server):
    command = [program("attnd-load"), *BRIEFLY, "--rate", "20,40", "--json"]
    environment = os.environ | {"ATTND_ADDRESS": server.address}
    done = subprocess.run(command, env=environment, capture_output=True, check=True)
    assert [run["rate"] for run in json.loads(done.stdout)["runs"]] == [20, 40]
    assert b"p99.9" in done.stderr


def test_failures_are_counted_by_status(measure):
    with Server("--max-queued-requests", "1", "--slots", "1") as server:
        report, text = measure(server.address, "--preset", "encoder", "--concurrency", "32")
    [failure] = report["runs"][0]["total"]["failures"]
    assert failure["status"] == "RESOURCE_EXHAUSTED"
    assert f"{failure['count']} failed with RESOURCE_EXHAUSTED" in text


def test_a_sweep_says_when_no_rate_meets_its_target(server, measure, workload):
    report, text = measure(server.address, *workload(TINY), "--sweep", "0.001")
    rates = [run["rate"] for run in report["runs"][1:]]
    assert len(rates) > 2
    assert rates == sorted(rates, reverse=True)
    assert report["sweep"]["highest_rate"] == 0
    assert "No rate that was tried met" in text


def test_a_sweep_reports_the_highest_run_that_passed(server, measure, workload):
    flags = ["--sweep", "60000", "--concurrency", "1", "--max-in-flight", "16"]
    report, _ = measure(server.address, *workload(TINY), *flags)
    passed = [run["rate"] for run in report["runs"][1:] if not run["total"]["unsent"]]
    assert report["sweep"]["highest_rate"] == max(passed, default=0)


def test_the_html_report_stands_alone_and_keeps_names_as_text(server, measure, workload, tmp_path):
    name = "<script>x</script>&\"'"
    kinds = workload(TINY | {"name": name}, TINY)
    measure(server.address, *kinds, "--concurrency", "1,4", "--html", tmp_path / "report.html")
    tags, attributes, texts = set(), set(), []

    class Parser(HTMLParser):
        def handle_starttag(self, tag, attrs):
            tags.add(tag)
            attributes.update(key for key, _ in attrs)

        def handle_data(self, data):
            texts.append(data)

    Parser().feed((tmp_path / "report.html").read_text())
    assert {"svg", "table"} <= tags
    assert "script" not in tags
    assert not attributes & {"src", "href"}
    assert name in texts


def test_a_plot_of_batch_sizes_has_no_tick_between_two_sizes(server, measure, workload, tmp_path):
    measure(
        server.address, *workload(TINY), "--concurrency", "1", "--html", tmp_path / "report.html"
    )
    plot = (tmp_path / "report.html").read_text().partition("Batch sizes")[2]
    assert re.findall(r'"middle">([\d.]+)<', plot) == ["0", "1"]


def test_a_terminal_shows_progress_and_an_interrupt_still_reports(server):
    ours, theirs = pty.openpty()
    command = [program("attnd-load"), "--address", server.address, "--seconds", "600", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs) as generator:
        os.close(theirs)
        shown = b""
        while not re.search(rb"\r\x1b\[K8 callers: \d+ s, [1-9][\d.]* requests/s", shown):
            shown += os.read(ours, 1024)
        generator.send_signal(signal.SIGINT)
        report = json.load(generator.stdout)
    os.close(ours)
    assert generator.returncode == 0
    assert 0 < report["runs"][0]["seconds"] < 600


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rate", "nan"], "--rate: is nan"),
        (["--rate", "5", "--concurrency", "2"], "excludes"),
        (["--preset", "huge"], "huge not in"),
        (["--length", "9,3"], "lengths.max is 3"),
        (["--html", "/no/such/folder/report.html"], "cannot write /no/such/folder"),
    ],
)
def test_bad_flags_are_named(server, flags, message):
    done = load(server.address, *flags)
    assert message in done.stdout
    assert done.returncode == 1


def test_an_unknown_key_is_named_with_its_file(server, workload):
    done = load(server.address, *workload(TINY | {"head_dim": 8}))
    assert re.search(r"workload\.json: .*head_dim", done.stdout)
    assert done.returncode == 1


def test_a_server_that_refuses_the_workload_ends_the_run_at_once():
    def refuse(path, messages, context):
        context.abort(grpc.StatusCode.UNIMPLEMENTED, "not \x1b[1mhere")

    with stub_server(refuse) as address:
        done = load(address, "--seconds", "600")
    assert r"first request of small with UNIMPLEMENTED: not \x1b[1mhere" in done.stdout
    assert done.returncode == 1


def test_the_workload_in_the_manual_runs(server, measure, tmp_path):
    path = tmp_path / "manual.json"
    path.write_text(example("load-testing.md", "sentences"))
    report, _ = measure(server.address, "--workload", path, "--length", "8", "--verify")
    assert [kind["name"] for kind in report["runs"][0]["kinds"]] == ["sentences", "decode"]


def test_the_comparison_runs_every_server(tmp_path):
    programs = program("attnd").parent
    script = [sys.executable, ROOT / "bench/server/serving.py", "--programs", programs]
    flags = ["--device", DEVICE, "--seconds", "0.2", "--rounds", "1", "--presets", "small"]
    done = run(*script, *flags, "--json", tmp_path / "all.json", timeout=600)
    assert done.returncode == 0, done.stdout
    report = json.loads((tmp_path / "all.json").read_text())
    assert list(report["races"]["small"]) == ["attnd", "echo"]
    servers = report["servers"]
    assert list(servers) == [
        "attnd",
        "batch size 1",
        "one slot",
        "echo",
        "PyTorch",
        "shared memory",
    ]
    unbatched = servers["batch size 1"]["small"]
    assert {size["size"] for run in unbatched for size in run["batch_sizes"]} == {1}
