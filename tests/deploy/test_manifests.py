"""The Dockerfile and the manifests are well formed, and agree with each other."""

import json
import re
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from manifests import (
    FINAL_STAGE,
    OVERLAYS,
    compose,
    container,
    container_variables,
    image_port,
    kubernetes,
    kustomized,
    pod,
    read,
)
from manual import example
from programs import DEPLOY, ROOT, run

SERVICE, HEALTH, METRICS = (
    image_port(f"ATTND_{name}") for name in ("LISTEN", "HEALTH_LISTEN", "METRICS_LISTEN")
)
# The first with stable gRPC probes, and the latest that there are schemas for.
KUBERNETES_VERSIONS = ["1.27", kubernetes_validate.utils.latest_version()]


def test_hadolint_has_no_complaint():
    run("hadolint", "--failure-threshold=style", ROOT / "Dockerfile")


def test_the_image_is_not_root_and_checks_its_own_health_port():
    assert int(re.search(r"^USER (\d+)", FINAL_STAGE, re.MULTILINE)[1]) > 0
    assert f"EXPOSE {SERVICE} {HEALTH} {METRICS}\n" in FINAL_STAGE
    check = json.loads(re.search(r"CMD (\[.*\])", FINAL_STAGE)[1])
    assert check == ["attnd", "--check-health", f"127.0.0.1:{HEALTH}"]


def test_every_manifest_names_the_image_of_this_version(unpacked):
    version = run(unpacked / "bin/attnd", "--version").split()[1]
    (runtime,) = read("kserve/serving-runtime.yaml")["spec"]["containers"]
    users = [compose()["attnd"], compose()["load"], runtime, *map(container, OVERLAYS)]
    users += [compose(first="replicas.yaml")[name] for name in ("attnd-1", "attnd-2", "load")]
    assert {user["image"] for user in users} == {f"attnd:{version}"}


def test_compose_mounts_files_that_exist():
    mounts = [mount for service in compose().values() for mount in service.get("volumes", [])]
    mounts = [mount for mount in mounts if mount["type"] == "bind"]
    assert mounts
    assert [mount["source"] for mount in mounts if not Path(mount["source"]).is_file()] == []
    home = compose()["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert home in [mount["target"] for mount in compose()["grafana"]["volumes"]]


def test_compose_publishes_only_on_loopback():
    ports = [port for service in compose("gpu.yaml").values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_compose_calls_the_ports_of_the_image():
    (job,) = read("compose/prometheus.yaml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"attnd:{METRICS}"]}]
    assert compose()["load"]["environment"]["ATTND_ADDRESS"] == f"attnd:{SERVICE}"
    assert [port["target"] for port in compose()["attnd"]["ports"]] == [SERVICE]


def test_composes_replicas_have_one_name_for_both_and_one_each():
    services = compose(first="replicas.yaml")
    assert services["load"]["environment"]["ATTND_ADDRESS"] == f"attnd:{SERVICE}"
    for name in ("attnd-1", "attnd-2"):
        assert services[name]["networks"]["default"]["aliases"] == ["attnd"]
        variables = services[name]["environment"]
        assert variables["ATTND_ADVERTISE"] == f"{name}:{SERVICE}"
        assert services["seaweedfs"]["environment"].items() <= variables.items()
        assert f"-name {variables['ATTND_DATA'].split('/')[2]} " in services["bucket"]["command"][0]
    assert not any("ports" in service for service in services.values())


def test_compose_accepts_the_files_that_the_manual_names():
    code = example("deploy.md", "docker compose")
    # Starting them needs Docker's engine. With --help, Compose only reads the flags.
    code = code.replace("docker compose", "docker-compose")
    run("bash", "-ec", code.replace(" up ", " up --help "), cwd=DEPLOY / "compose")
    code = code.replace("up --build", "config --services")
    services = run("bash", "-ec", code, cwd=DEPLOY / "compose").split()
    assert (services.count("grafana"), services.count("seaweedfs")) == (2, 1)


def test_the_manuals_kustomization_gives_the_pods_their_secrets(tmp_path):
    (tmp_path / "kustomization.yaml").write_text(example("deploy.md", "secretGenerator"))
    (tmp_path / "attnd").symlink_to(ROOT)
    for name in ("tls.crt", "tls.key", "tokens", "s3.env"):
        (tmp_path / name).write_text("ATTND_DATA=s3://bucket/prefix\n")
    objects = list(yaml.safe_load_all(run("kustomize", "build", tmp_path)))
    (deployment,) = (json.dumps(item) for item in objects if item["kind"] == "Deployment")
    secrets = [item["metadata"]["name"] for item in objects if item["kind"] == "Secret"]
    assert [f'"{name}"' in deployment for name in secrets] == [True] * 3
    assert "registry.example.com/attnd:" in deployment


def test_the_s3_component_takes_its_settings_from_a_secret_and_has_an_account():
    overlay = "gpu+secure+s3"
    assert container(overlay)["envFrom"] == [{"secretRef": {"name": "attnd-s3"}}]
    account = kubernetes(overlay)["ServiceAccount"]["metadata"]["name"]
    assert pod(overlay)["spec"]["serviceAccountName"] == account


@pytest.mark.parametrize("version", KUBERNETES_VERSIONS)
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_kubernetes_objects_fit_their_schemas(overlay, version):
    objects = kubernetes(overlay)
    assert len(objects) == 4 + ("contexts" in overlay or "s3" in overlay)
    for item in objects.values():
        kubernetes_validate.validate(item, version, strict=True)


def test_the_schemas_refuse_a_misspelt_field():
    misspelt = json.dumps(kubernetes("cpu")["Deployment"]).replace("readinessProbe", "readyProbe")
    with pytest.raises(kubernetes_validate.ValidationError, match="readyProbe"):
        kubernetes_validate.validate(json.loads(misspelt), KUBERNETES_VERSIONS[0], strict=True)


def test_the_serving_runtime_makes_a_valid_pod_on_the_service_port():
    containers = read("kserve/serving-runtime.yaml")["spec"]["containers"]
    item = {"apiVersion": "v1", "kind": "Pod", "spec": {"containers": containers}}
    kubernetes_validate.validate(item, KUBERNETES_VERSIONS[0], strict=True)
    assert [port["containerPort"] for port in containers[0]["ports"]] == [SERVICE]


def test_kserve_would_choose_the_runtime_for_the_inference_service():
    objects = kustomized(DEPLOY / "kserve", images=[{"name": "attnd", "newName": "mine"}])
    runtime = objects["ServingRuntime"]["spec"]
    model = objects["InferenceService"]["spec"]["predictor"]["model"]
    # What GetSupportingRuntimes asks, in KServe's pkg/apis/serving/v1beta1/predictor_model.go.
    assert model["modelFormat"] | {"autoSelect": True} in runtime["supportedModelFormats"]
    assert model.get("protocolVersion", "v1") in runtime["protocolVersions"]
    assert model["protocolVersion"] == "grpc-v2"
    (server,) = runtime["containers"]
    assert (server["name"], server["image"].partition(":")[0]) == ("kserve-container", "mine")


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_kubernetes_calls_the_ports_of_the_image(overlay):
    server = container(overlay)
    ports = {port["name"]: port["containerPort"] for port in server["ports"]}
    assert ports == {"grpc": SERVICE, "health": HEALTH, "metrics": METRICS}
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert server[probe]["grpc"] == {"port": HEALTH}
    assert pod(overlay)["metadata"]["annotations"]["prometheus.io/port"] == str(METRICS)
    assert container_variables(server)["ATTND_ADVERTISE"] == f"127.0.0.1:{SERVICE}"
    (port,) = kubernetes(overlay)["Service"]["spec"]["ports"]
    # A headless service translates no port.
    assert port["port"] == ports[port["targetPort"]] == SERVICE


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_selector_finds_the_pods(overlay):
    objects, labels = kubernetes(overlay), pod(overlay)["metadata"]["labels"]
    assert objects["Service"]["spec"]["selector"] == labels
    assert objects["PodDisruptionBudget"]["spec"]["selector"] == {"matchLabels": labels}
    target = objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert target["name"] == objects[target["kind"]]["metadata"]["name"]


def test_every_pod_has_a_memory_limit_and_leaves_its_budgets_to_follow_that():
    (runtime,) = read("kserve/serving-runtime.yaml")["spec"]["containers"]
    for server in [runtime, *map(container, OVERLAYS)]:
        resources = server["resources"]
        assert resources["limits"]["memory"] == resources["requests"]["memory"]
        assert not re.search("_MEMORY|_BYTES", " ".join(container_variables(server)))
