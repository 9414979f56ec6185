import tarfile

import pytest

pytest.register_assert_rewrite("programs")

from programs import BUILD, serving  # noqa: E402


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    """The server's archive, in a folder that it was not made for."""
    (archive,) = BUILD.glob("packages/*.tar.gz")
    folder = tmp_path_factory.mktemp("archive")
    with tarfile.open(archive) as contents:
        contents.extractall(folder, filter="data")
    return (folder / archive.name.removesuffix(".tar.gz")).rename(folder / "some where")


@pytest.fixture(scope="session")
def address(unpacked):
    with serving(unpacked / "bin/attnd") as addresses:
        yield addresses["listening"]


@pytest.fixture(scope="session", autouse=True)
def private_data(tmp_path_factory):
    """No server's default --data is in the home folder of whoever runs the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield
