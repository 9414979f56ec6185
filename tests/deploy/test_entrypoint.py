"""The image saves only to a volume."""

import pytest
from manifests import FINAL_STAGE, compose, container, kubernetes, pod
from programs import DEPLOY, run


@pytest.fixture
def start(tmp_path):
    """Gives what the entry point printed, with stand-ins for the server and for the mount table."""

    def start(*flags, mounted, **variables):
        scripts = {"attnd": 'echo "[$ATTND_DATA]" "$@"', "mountpoint": f'[ "$2" = {mounted} ]'}
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        return run(DEPLOY / "entrypoint.sh", *flags, env={"PATH": tmp_path, **variables})

    return start


def test_with_no_volume_it_saves_nowhere_and_says_so(start):
    assert 'ENTRYPOINT ["/opt/attnd/entrypoint.sh"]' in FINAL_STAGE
    notice, started = start("--slots=2", mounted="/elsewhere").splitlines()
    assert "no volume is mounted at /data" in notice
    assert started == "[none] --slots=2"


def test_a_folder_that_the_operator_names_is_left_alone(start):
    assert start("--data=/x", mounted="/elsewhere") == "[] --data=/x\n"
    assert start(mounted="/data", ATTND_DATA="none") == "[none]\n"


def test_compose_and_the_kubernetes_component_give_it_a_volume(start):
    server = compose()["attnd"]
    (volume,) = (each for each in server["volumes"] if each["source"] == "contexts")
    assert server["environment"]["ATTND_PUBLIC_CONTEXTS"] == "1"
    overlay = "cpu+contexts"
    (mount,), (claimed,) = container(overlay)["volumeMounts"], pod(overlay)["spec"]["volumes"]
    claim = kubernetes(overlay)["PersistentVolumeClaim"]["metadata"]["name"]
    assert claimed == {"name": mount["name"], "persistentVolumeClaim": {"claimName": claim}}
    for path in (volume["target"], mount["mountPath"]):
        assert start(mounted=path) == "[/data/contexts]\n"
