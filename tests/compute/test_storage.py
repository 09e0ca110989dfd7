"""Local folders and fsspec URLs behave alike."""

import subprocess
import sys

import pytest

from lrpipe.compute import storage


@pytest.fixture(params=["local", "remote"])
def folder(request, tmp_path):
    url = f"{tmp_path}/store" if request.param == "local" else f"memory://{tmp_path.name}/store"
    assert storage.is_remote(url) == (request.param == "remote")
    yield url
    storage.remove(url)


def test_what_is_written_can_be_read_in_every_way(folder):
    url = f"{folder}/deep/file"
    storage.write(url, [b"abc", memoryview(b"def")], to_keep=True)
    storage.flush(folder)
    assert (storage.read(url), storage.read(url, 2, 4), bytes(storage.view(url))) == (b"abcdef", b"cd", b"abcdef")
    with storage.open_writer(url) as file:
        file.write(b"new")
    with storage.open_reader(url) as file:
        assert file.read() == b"new"


def test_an_empty_file_can_be_viewed(folder):
    storage.write(f"{folder}/empty", [])
    assert storage.view(f"{folder}/empty") == b""


def test_folders_are_listed_and_removed_whole(folder):
    assert storage.children(folder) == []
    for name in ("b/c", "a"):
        storage.write(f"{folder}/{name}", [b"x"])
    assert storage.children(folder) == ["a", "b"]
    storage.remove(f"{folder}/b")
    assert (storage.exists(f"{folder}/a"), storage.exists(f"{folder}/b/c")) == (True, False)


@pytest.mark.parametrize("folder", ["local"], indirect=True)  # fsspec's memory store cannot put off a commit
def test_a_failed_replacement_leaves_the_old_file_and_no_draft(folder):
    url = f"{folder}/file"
    storage.replace(url, b"old")
    with pytest.raises(KeyError), storage.replacing(url, drafts=folder) as file:
        file.write(b"new")
        raise KeyError
    assert (storage.read(url), storage.children(folder)) == (b"old", ["file"])


def test_local_paths_do_not_import_fsspec():
    code = """
import sys
from lrpipe.compute import storage
url = storage.absolute("file")
storage.replace(url, b"x"), storage.read(url), storage.remove(url)
print("fsspec" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
