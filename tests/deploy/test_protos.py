"""The protos, for those who generate their own stubs."""

import os
import shutil
from pathlib import Path

import pytest
from programs import ROOT, run

PROTOS = sorted((ROOT / "proto/attnd/v1").glob("*.proto"))


def breaking(folder, **options):
    if "ATTND_RELEASE_PROTOS" not in os.environ:
        pytest.skip("this clone does not have release 0.1.0")
    rules = ["--config", ROOT / "proto/buf.yaml"]
    return run(
        "buf",
        "breaking",
        folder,
        "--against",
        os.environ["ATTND_RELEASE_PROTOS"],
        *rules,
        **options,
    )


def test_nothing_of_release_0_1_0_is_broken():
    breaking(ROOT / "proto")


def test_buf_would_notice(tmp_path):
    copy = Path(shutil.copytree(ROOT / "proto", tmp_path / "proto"))
    changed = copy / "attnd/v1/attention.proto"
    changed.write_text(changed.read_text().replace(" causal = ", " is_causal = "))
    assert "is_causal" in breaking(copy, succeeds=False)


def test_each_has_the_options_for_go_and_java(tmp_path):
    for proto in PROTOS:
        assert 'option go_package = "attnd/v1;attndv1";' in proto.read_text(), proto
    run("protoc", f"-I{ROOT / 'proto'}", f"--java_out={tmp_path}", *PROTOS)
    for message in ("AttentionRequest", "CacheInfo", "OpenContextRequest", "Tensor"):
        assert (tmp_path / f"attnd/v1/{message}.java").is_file()
