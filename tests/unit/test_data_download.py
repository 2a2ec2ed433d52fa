"""torchvision's real downloader, pointed at a server on loopback."""

import functools
import hashlib
import http.server
import shutil
import socket
import threading
from pathlib import Path

import numpy as np
import pytest
from torchvision import datasets

import datafiles
from decentsgd import data
from decentsgd.data import packed
from decentsgd.errors import InputError


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def site(tmp_path):
    """A folder and the address that serves it."""
    folder = tmp_path / "site"
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def md5(path):
    return hashlib.md5(Path(path).read_bytes(), usedforsecurity=False).hexdigest()


def test_an_interrupted_download_leaves_nothing_and_the_next_try_works(site, tmp_path, monkeypatch):
    folder, address = site
    (_, labels), _ = datafiles.write_idx_set(folder, gzipped=True)
    resources = [(name, md5(folder / name)) for name, _ in datasets.MNIST.resources]
    monkeypatch.setattr(datasets.MNIST, "mirrors", [address])
    monkeypatch.setattr(datasets.MNIST, "resources", resources)
    last = folder / resources[-1][0]
    hidden = last.rename(folder / "hidden")
    with pytest.raises(InputError, match=r"download failed.*404"):
        data.load("mnist", tmp_path / "root")
    assert not any((tmp_path / "root").iterdir())

    hidden.rename(last)
    assert np.array_equal(data.load("mnist", tmp_path / "root").train.labels, labels)
    assert datasets.MNIST(tmp_path / "root").targets.tolist() == labels.tolist()
    shutil.rmtree(folder)
    assert len(data.load("mnist", tmp_path / "root").train) == len(labels)


@pytest.mark.filterwarnings("ignore:.*align should be passed", "ignore::DeprecationWarning")
def test_cifar_is_downloaded_as_an_archive(site, tmp_path, monkeypatch):
    folder, address = site
    (_, labels), _ = datafiles.write_cifar10(tmp_path / "source", 20, 5)
    archive = shutil.make_archive(folder / "cifar", "gztar", tmp_path / "source")
    monkeypatch.setattr(datasets.CIFAR10, "url", f"{address}cifar.tar.gz")
    monkeypatch.setattr(datasets.CIFAR10, "tgz_md5", md5(archive))
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda path, md5: Path(path).is_file())
    assert np.array_equal(data.load("cifar10", tmp_path / "root").train.labels, labels)
    assert [path.name for path in (tmp_path / "root").iterdir()] == ["cifar-10-batches-py"]


def test_emnist_is_downloaded_as_a_zip_of_gzipped_files(site, tmp_path, monkeypatch):
    folder, address = site
    prefixes = "emnist-balanced-train", "emnist-balanced-test"
    parts = datafiles.write_idx_set(tmp_path / "source/gzip", prefixes=prefixes, classes=47, gzipped=True)
    archive = shutil.make_archive(folder / "gzip", "zip", tmp_path / "source")
    monkeypatch.setattr(datasets.EMNIST, "url", f"{address}gzip.zip")
    monkeypatch.setattr(datasets.EMNIST, "md5", md5(archive))
    assert np.array_equal(data.load("emnist", tmp_path / "root").test.labels, parts[1][1])


def test_a_server_that_never_answers_ends_the_download(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(
            datasets.CIFAR10, "url", f"http://127.0.0.1:{silent.getsockname()[1]}/cifar.tar.gz"
        )
        monkeypatch.setattr(packed, "_STALLED_DOWNLOAD_S", 0.2)
        with pytest.raises(InputError, match=r"download failed.*timed out"):
            data.load("cifar10", tmp_path)
    assert socket.getdefaulttimeout() is None
