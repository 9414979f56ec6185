"""Runs the manual's commands for tritonclient, perf_analyzer and grpcurl as they are written."""

import json
import re
import sys

import pytest
from manual import example
from programs import run, serving


def shell(code, address, **options):
    return run("bash", "-ec", code.replace("127.0.0.1:50051", address), **options)


def test_tritonclient(address):
    code = example("kserve.md", "tritonclient").replace("127.0.0.1:50051", address)
    assert run(sys.executable, "-c", code) == "(128, 8, 64)\n"


@pytest.mark.parametrize("more", ["", "--streaming"])
def test_perf_analyzer(address, more):
    command = example("kserve.md", "perf_analyzer").strip()
    assert "Request count: 200" in shell(f"{command} {more}", address)


def test_a_conversation_with_grpcurl(unpacked, tmp_path):
    code = example("api.md", "SaveContext")
    with serving(unpacked / "bin/attnd", f"--data={tmp_path}") as addresses:
        printed = shell(code, addresses["listening"]).split()
        refusal = shell(
            example("api.md", "v1.Attnd/OpenContext"), addresses["listening"], succeeds=False
        )
    # A comment after a command starts with what that prints. Closing a cache prints {}.
    assert [line for line in printed if line != "{}"] == re.findall(r"\S +# (\S+)", code)
    assert re.search(r"NotFound.*nothing", refusal, re.DOTALL)


def test_grpcurl_finds_and_calls_kserve(address):
    services = run("grpcurl", "-plaintext", address, "list").split()
    assert {"attnd.v1.Attnd", "inference.GRPCInferenceService"} <= set(services)
    x = {"name": "x", "datatype": "FP32", "shape": [2], "contents": {"fp32_contents": [7, 7]}}
    request = json.dumps({"model_name": "softmax", "inputs": [x]})
    method = "inference.GRPCInferenceService/ModelInfer"
    reply = json.loads(run("grpcurl", "-plaintext", "-d", request, address, method))
    # The float32 pair 0.5, 0.5.
    assert reply["raw_output_contents"] == ["AAAAPwAAAD8="]
