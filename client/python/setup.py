"""Generates the package's protobuf modules from the repository's proto/ folder."""

import re
import subprocess
import sys
from pathlib import Path

from setuptools import setup

HERE = Path(__file__).resolve().parent
PROTO = HERE.parent.parent / "proto"
SOURCE = HERE / "src"

# protoc makes each module refuse any runtime older than itself, which would tie the package to the
# day it was built. The rest of a module is a serialized descriptor that older runtimes load too.
VERSION_CHECK = re.compile(
    r"^from google\.protobuf import runtime_version .*\n|^_runtime_version\.\w+\([^)]*\)\n",
    re.MULTILINE,
)
STUB_OPTIONS = "# mypy: allow-any-generics, disable-error-code=valid-type\n"


def generate_messages() -> None:
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={PROTO}"]
    outputs = [f"--python_out={SOURCE}", f"--pyi_out={SOURCE}"]
    subprocess.run([*protoc, *outputs, *sorted(PROTO.glob("attnd/v1/*.proto"))], check=True)
    for module in SOURCE.glob("attnd/v1/*_pb2.py"):
        module.write_text(VERSION_CHECK.sub("", module.read_text("utf-8")), "utf-8")
    # protoc's type stubs use bare generics, and let a field named `bytes` hide that type.
    for stub in SOURCE.glob("attnd/v1/*_pb2.pyi"):
        stub.write_text(STUB_OPTIONS + stub.read_text("utf-8"), "utf-8")


# A source distribution has no proto/ beside it, and carries the modules ready made.
if PROTO.is_dir():
    generate_messages()
setup()
