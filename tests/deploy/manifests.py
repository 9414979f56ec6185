"""The Dockerfile and the files in deploy/, as their own tools read them."""

import functools
import json
import os
import re
import tempfile
from pathlib import Path

import yaml
from programs import DEPLOY, ROOT, run

DOCKERFILE = (ROOT / "Dockerfile").read_text()
FINAL_STAGE = DOCKERFILE.rpartition("\nFROM ")[2]
IMAGE_VARIABLES = dict(re.findall(r"\b(ATTND_\w+)=(\S+)", FINAL_STAGE))
OVERLAYS = ["cpu", "gpu", "cpu+secure", "gpu+secure+contexts", "gpu+secure+s3"]


def image_port(variable):
    return int(IMAGE_VARIABLES[variable].rpartition(":")[2])


def read(path):
    return yaml.safe_load((DEPLOY / path).read_text())


@functools.cache
def compose(*files, first="compose.yaml"):
    """The services. Compose checks the files against its schema as it reads them."""
    flags = [f"--file={DEPLOY / 'compose' / name}" for name in (first, *files)]
    return json.loads(run("docker-compose", *flags, "config", "--format=json"))["services"]


@functools.cache
def kubernetes(overlay):
    base, *components = (DEPLOY / "kubernetes" / name for name in overlay.split("+"))
    return kustomized(base, components)


def kustomized(base, components=(), **settings):
    """The objects by kind, through a user's own kustomization."""
    with tempfile.TemporaryDirectory() as folder:
        base, *components = (
            os.path.relpath(path, Path(folder).resolve()) for path in (base, *components)
        )
        kustomization = {"resources": [base], "components": components, **settings}
        Path(folder, "kustomization.yaml").write_text(json.dumps(kustomization))
        return {
            item["kind"]: item for item in yaml.safe_load_all(run("kustomize", "build", folder))
        }


def pod(overlay):
    return kubernetes(overlay)["Deployment"]["spec"]["template"]


def container(overlay):
    (only,) = pod(overlay)["spec"]["containers"]
    return only


def container_variables(container):
    """As the kubelet would set them, in a pod whose address is loopback."""
    variables = {}
    for entry in container["env"]:
        match entry:
            case {"value": value}:
                value = re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], value)
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                value = "127.0.0.1"
            case {"valueFrom": {"resourceFieldRef": {"resource": "requests.cpu"}}}:
                value = container["resources"]["requests"]["cpu"]
            case _:
                raise AssertionError(f"cannot evaluate {entry}")
        variables[entry["name"]] = value
    return variables
