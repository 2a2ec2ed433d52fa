"""A file's bytes, out of whatever they were compressed or archived with, and its text."""

from __future__ import annotations

import bz2
import codecs
import gzip
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from io import BytesIO
from pathlib import Path, PurePosixPath

from decentsgd.graph_manager.graphs.limits import MAX_BYTES, check_bytes

#: Reading stops here, which is enough to know that a file is too large.
ENOUGH = MAX_BYTES + 1


def unpacked(path: Path) -> bytes:
    """The one file inside all the packing. A sparse matrix of scipy's stays the archive that it is."""
    with path.open("rb") as file:
        data = file.read(ENOUGH)
    for _ in range(3):  # as for an .npz in a .tar.gz
        check_bytes(len(data))
        data = next((unpack(data) for magic, unpack in PACKINGS.items() if re.match(magic, data)), data)
    check_bytes(len(data))
    return data


def decoded(data: bytes) -> str:
    try:
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ValueError("it is neither text nor an array of numpy's or scipy's; save it as CSV or GraphML")
    return re.sub(r"\r+\n?", "\n", text.replace("\ufeff", "")).rstrip("\x1a")


def _zlib(data: bytes) -> bytes:
    inner = zlib.decompressobj().decompress(data, ENOUGH)
    return inner if len(inner) == ENOUGH else zlib.decompress(data)  # only this notices a missing end


def _zip(data: bytes) -> bytes:
    archive = zipfile.ZipFile(BytesIO(data))
    check_bytes(sum(each.file_size for each in archive.infolist()))
    names = [name for name in archive.namelist() if not name.endswith("/")]
    return data if {"format.npy", "shape.npy", "data.npy"} <= {*names} else archive.read(_only(names))


def _tar(data: bytes) -> bytes:
    with tarfile.open(fileobj=BytesIO(data)) as archive:
        file = archive.extractfile(_only([each.name for each in archive if each.isfile()]))
        assert file is not None
        return file.read(ENOUGH)


def _only(names: list[str]) -> str:
    names = [name for name in names if not PurePosixPath(name).name.startswith(("._", ".DS_Store"))]  # macOS
    if len(names) != 1:
        raise ValueError(f"it holds {len(names)} files or arrays; save one alone, and a spreadsheet as CSV")
    return names[0]


PACKINGS: dict[bytes, Callable[[bytes], bytes]] = {
    rb"(?s).{257}ustar(\x0000|  \x00)": _tar,
    rb"\x1f\x8b": lambda data: gzip.GzipFile(fileobj=BytesIO(data)).read(ENOUGH),
    rb"BZh[1-9]": lambda data: bz2.BZ2File(BytesIO(data)).read(ENOUGH),
    rb"\xfd7zXZ|\]\x00\x00": lambda data: lzma.LZMAFile(BytesIO(data)).read(ENOUGH),  # noqa: SIM115
    rb"x[\x01^\x9c\xda]": _zlib,
    rb"PK\x03\x04": _zip,
}
