"""What was written for release 0.1.0, or stored with it, works with today's server and client."""

import os
import sys

import numpy as np
import pytest
from support import ROOT, Server, run, run_load

FOLDER = ROOT / "tests/compatibility"


def smoke(folder, **environment):
    """Gives the client that the program imported, and the export that it stored."""
    folder.mkdir()
    with Server("--shared-memory-socket", folder / "socket") as server:
        arguments = [server.address, folder / "socket", folder]
        done = run(sys.executable, FOLDER / "smoke.py", *arguments, **environment)
    assert done.returncode == 0, done.stdout
    return done.stdout.splitlines()[-1], np.load(folder / "export.npz")


def test_a_program_for_the_release_runs_with_todays_client(tmp_path):
    assert smoke(tmp_path / "new")[1]["lengths"].tolist() == [1101, 1, 70]


def test_the_releases_client_works_and_its_export_opens(client, tmp_path):
    installed = os.environ.get("ATTND_RELEASE_CLIENT")
    if not installed:
        pytest.skip(
            "the client of release 0.1.0 is not installed; a shallow clone lacks its commit"
        )
    imported, stored = smoke(tmp_path / "old", PYTHONPATH=installed)
    assert imported.startswith(installed)
    with client.cache(stored) as cache:
        again = cache.export()
    assert (stored["version"], again["version"]) == (1, 2)
    for key in set(stored) - {"version"}:
        np.testing.assert_array_equal(again[key], stored[key], strict=True)


def test_a_workload_file_of_version_1_runs(server):
    done = run_load(server.address, "--workload", FOLDER / "workload-version-1.json", "--verify")
    assert done.returncode == 0, done.stdout
    for name in ["sentences", "steps", "rows", "states"]:
        assert name in done.stdout
