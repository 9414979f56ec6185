"""The dashboard, the alerts and the autoscaler's metric, in a real Prometheus of a real server."""

import json
import math
import re
import shutil
import socket
import time
import urllib.parse
import urllib.request

import pytest
from manifests import kubernetes, read
from manual import example
from programs import DEPLOY, ROOT, run, running, serving

DASHBOARD = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
PANELS = {
    f"{panel['title']}: {target['legendFormat']}": target
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
}
(ALERT_GROUP,) = read("monitoring/alerts.yaml")["groups"]
ALERTS = {rule["alert"]: rule for rule in ALERT_GROUP["rules"]}
(ADAPTER_RULE,) = read("monitoring/prometheus-adapter.yaml")["rules"]["custom"]

SELECTOR = re.compile(r"\battnd_\w+(?:\{[^}]*\})?")
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Prometheus:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self.address = f"127.0.0.1:{unused.getsockname()[1]}"

    def query(self, expression):
        """A (labels, value) for each series."""
        form = urllib.parse.urlencode({"query": expression}).encode()
        with HTTP.open(f"http://{self.address}/api/v1/query", form, timeout=30) as reply:
            series = json.load(reply)["data"]["result"]
        return [(one["metric"], float(one["value"][1])) for one in series]

    def wait_for(self, expression):
        deadline, problem = time.monotonic() + 120, "no result"
        while time.monotonic() < deadline:
            try:
                if self.query(expression):
                    return
            except OSError as error:
                problem = error
            time.sleep(0.1)
        raise AssertionError(f"{expression}: {problem}")


@pytest.fixture(scope="module")
def prometheus(unpacked, tmp_path_factory):
    """It has watched the pod "busy" answer some requests and refuse others, and "idle" get none."""
    folder, prometheus = tmp_path_factory.mktemp("prometheus"), Prometheus()
    attnd = unpacked / "bin/attnd"
    with serving(attnd, "--max-sequences=1") as busy, serving(attnd) as idle:
        targets = [
            {"targets": [addresses["metrics"]], "labels": {"namespace": "test", "pod": name}}
            for name, addresses in {"busy": busy, "idle": idle}.items()
        ]
        job = {"job_name": "pods", "scrape_interval": "1s", "static_configs": targets}
        (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn"]
        with running(
            "prometheus", *flags, f"--web.listen-address={prometheus.address}", cwd=folder
        ):
            prometheus.wait_for("count(count_over_time(attnd_ready[1m]) > 1) == 2")
            load = [unpacked / "bin/attnd-load", "--address", busy["listening"], "--warm-up=0"]
            run(*load, "--seconds=1")
            run(*load, "--seconds=0.2", "--preset=ragged", "--length=2", succeeds=False)
            prometheus.wait_for('attnd_requests_total{status="INVALID_ARGUMENT"} > 0')
            yield prometheus


def test_promtool_accepts_the_configuration_and_its_rules(tmp_path):
    # Side by side, as Compose mounts them.
    configuration = shutil.copy(DEPLOY / "compose/prometheus.yaml", tmp_path)
    shutil.copy(DEPLOY / "monitoring/alerts.yaml", tmp_path)
    assert f"{len(ALERTS)} rules found" in run("promtool", "check", "config", configuration)


def test_each_alert_fires_when_it_should():
    cases = ROOT / "tests/deploy/alerts_test.yaml"
    assert set(re.findall(r"alertname: (\w+)", cases.read_text())) == set(ALERTS)
    run("promtool", "test", "rules", cases)


@pytest.mark.parametrize("alert", ALERTS)
def test_an_alert_reads_series_that_the_server_exports(prometheus, alert):
    rule = ALERTS[alert]
    selectors = SELECTOR.findall(rule["expr"])
    assert selectors
    named = set(re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"]))
    for selector in selectors:
        series = prometheus.query(selector)
        assert series, selector
        assert named <= set(series[0][0])


def test_a_healthy_server_sets_off_no_alert(prometheus):
    assert [alert for alert, rule in ALERTS.items() if prometheus.query(rule["expr"])] == []


@pytest.mark.parametrize("panel", PANELS)
def test_a_panel_has_something_to_draw(prometheus, panel):
    target = PANELS[panel]
    expression = target["expr"].replace("$instance", ".+").replace("$__rate_interval", "5m")
    drawn = [labels for labels, value in prometheus.query(expression) if math.isfinite(value)]
    assert drawn
    assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(drawn[0])


def test_the_manuals_query_gives_the_busy_servers_mean_wait(prometheus):
    waits = prometheus.query(example("operations.md", "rate("))
    assert [labels["pod"] for labels, value in waits if value > 0] == ["busy"]


def test_the_dashboard_lists_the_servers(prometheus):
    (variable,) = (one for one in DASHBOARD["templating"]["list"] if one["type"] == "query")
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    assert len({labels[label] for labels, _ in prometheus.query(metric)}) == 2


@pytest.mark.parametrize("overlay", ["cpu", "gpu"])
def test_the_autoscaler_asks_for_the_adapters_metric(overlay):
    (metric,) = kubernetes(overlay)["HorizontalPodAutoscaler"]["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] == ADAPTER_RULE["name"]["as"]


def test_that_metric_is_a_pods_mean_wait_and_zero_when_idle(prometheus):
    (name,) = {labels["__name__"] for labels, _ in prometheus.query(ADAPTER_RULE["seriesQuery"])}
    fields = {"Series": name, "LabelMatchers": 'namespace="test"', "GroupBy": "pod"}
    query = re.sub(r"<<\.(\w+)>>", lambda field: fields[field[1]], ADAPTER_RULE["metricsQuery"])
    waits = {labels["pod"]: value for labels, value in prometheus.query(query)}
    ((_, mean),) = prometheus.query("attnd_queue_seconds_sum / attnd_queue_seconds_count > 0")
    assert waits == {"busy": pytest.approx(mean, rel=0.01), "idle": 0}
