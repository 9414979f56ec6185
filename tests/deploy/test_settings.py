"""The real programs start and work with the flags and variables that each deployment gives them."""

import re

import pytest
from manifests import IMAGE_VARIABLES, OVERLAYS, compose, container, container_variables, pod, read
from programs import run, serving

BRIEFLY = ["--warm-up=0", "--seconds=1"]


def server_variables(deployment):
    match deployment.split():
        case ["image"]:
            added = {}
        case ["compose", *files]:
            added = compose(*files)["attnd"]["environment"]
        case ["replicas"]:
            added = compose(first="replicas.yaml")["attnd-1"]["environment"]
        case ["kubernetes", overlay]:
            added = container_variables(container(overlay))
        case ["kserve"]:
            added = container_variables(
                read("kserve/serving-runtime.yaml")["spec"]["containers"][0]
            )
    return IMAGE_VARIABLES | added


PLAINTEXT = ["image", "compose", "compose gpu.yaml", "kubernetes cpu", "kubernetes gpu", "kserve"]


@pytest.fixture(scope="module")
def server_help(unpacked):
    return run(unpacked / "bin/attnd", "--help")


@pytest.mark.parametrize("deployment", [*PLAINTEXT, "replicas", "kubernetes gpu+secure+s3"])
def test_every_variable_is_one_that_the_server_reads(deployment, server_help):
    used = {name for name in server_variables(deployment) if name.startswith("ATTND_")}
    assert used - set(re.findall(r"ATTND_\w+", server_help)) == set()


@pytest.mark.parametrize("deployment", PLAINTEXT)
def test_the_server_is_healthy_with_them(deployment, unpacked):
    attnd = unpacked / "bin/attnd"
    with serving(attnd, **server_variables(deployment)) as addresses:
        run(attnd, "--check-health", addresses["health"], env=IMAGE_VARIABLES)


def test_the_load_job_runs(unpacked, address):
    job = compose()["load"]
    command = [flag for flag in job["command"] if not flag.startswith("--seconds=")]
    assert len(command) == len(job["command"]) - 1
    (program,) = job["entrypoint"]
    run(unpacked / "bin" / program, *command, "--seconds=1", env={"ATTND_ADDRESS": address})


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_a_pod_has_time_to_drain_and_finish_the_longest_request(overlay, server_help):
    longest = re.search(r"--max-compute-seconds SECONDS \[(\d+)\]", server_help)[1]
    drain = container_variables(container(overlay))["ATTND_DRAIN_SECONDS"]
    needed = int(drain) + int(longest)
    if "contexts" in overlay or "s3" in overlay:
        needed += int(re.search(r"--hand-over-seconds SECONDS \[(\d+)\]", server_help)[1])
    assert pod(overlay)["spec"]["terminationGracePeriodSeconds"] > needed


def test_a_secure_pod_needs_tls_and_a_token_but_its_probes_do_not(unpacked, tmp_path):
    # The secrets, with the keys that the manual gives them, where the pod mounts them.
    folders = {}
    for mount in container("cpu+secure")["volumeMounts"]:
        folders[mount["name"]] = tmp_path / mount["mountPath"].lstrip("/")
        folders[mount["name"]].mkdir(parents=True)
    assert list(folders) == [volume["name"] for volume in pod("cpu+secure")["spec"]["volumes"]]
    tokens, certificate = folders["tokens"] / "tokens", folders["tls"] / "tls.crt"
    tokens.write_text("0123456789abcdef0123456789abcdef\n")
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=attnd -addext subjectAltName=DNS:attnd"
    run("openssl", *request.split(), "-keyout", folders["tls"] / "tls.key", "-out", certificate)
    variables = {
        name: f"{tmp_path}{value}" if value.startswith("/") else value
        for name, value in server_variables("kubernetes cpu+secure").items()
    }

    with serving(unpacked / "bin/attnd", **variables) as addresses:
        run(unpacked / "bin/attnd", "--check-health", addresses["health"])
        load = [unpacked / "bin/attnd-load", f"--address={addresses['listening']}", *BRIEFLY]
        tls = [f"--tls-ca={certificate}", "--tls-server-name=attnd"]
        run(*load, *tls, f"--token-file={tokens}", "--verify")
        assert "UNAUTHENTICATED" in run(*load, *tls, succeeds=False)
        assert "UNAVAILABLE" in run(*load, succeeds=False)
