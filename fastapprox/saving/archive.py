"""The container: an uncompressed ``.npz`` of numeric arrays, one of which holds a JSON header."""

import json
import math
import os
import shutil
import uuid
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib import format as npy

from fastapprox._types import Array

FORMAT = "fastapprox.posterior"
VERSION = 3
_READABLE = range(1, VERSION + 1)
_HEADER = "header"


def write(path: str, content: Any, arrays: Mapping[str, Array]) -> None:
    """Write the whole file, or leave whatever was at ``path`` as it was."""
    header = {"format": FORMAT, "version": VERSION, "posterior": content}
    text = json.dumps(header, allow_nan=False).encode()
    members: dict[str, Any] = {_HEADER: np.frombuffer(text, np.uint8), **arrays}
    target = os.path.realpath(path)  # write through a link, not over it
    if os.path.exists(target) and not os.path.isfile(target):
        raise ValueError(f"path is {path!r}, which is not a regular file. Name a file to write.")
    draft = os.path.join(os.path.dirname(target), f".fastapprox-{uuid.uuid4().hex}.tmp")
    try:
        file = open(draft, "xb")  # noqa: SIM115 (the draft is ours to remove only if this succeeds)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    try:
        with file:
            if os.path.exists(target):  # it may hold training rows, and be private for that reason
                shutil.copymode(target, draft)
            np.savez(file, **members)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException:
        os.unlink(draft)
        raise


def read(path: str) -> tuple[Any, dict[str, Array]]:
    """The header's content and the arrays; a ValueError says what is wrong with a bad file."""
    with open(path, "rb") as file:
        if not b"PK\x03\x04".startswith(file.read(4)):
            raise _foreign(path)
        size = os.fstat(file.fileno()).st_size
        try:
            with zipfile.ZipFile(file) as archive:
                members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
                header = _header(archive, members.pop(_HEADER, None), size)
                if header.get("format") == FORMAT and header.get("version") in _READABLE:
                    if sum(info.file_size for info in members.values()) > size:
                        raise ValueError("its arrays claim more bytes than the file has")
                    arrays = {name: _array(archive, info, size) for name, info in members.items()}
                    return header["posterior"], arrays
        except Exception as error:  # zipfile and NumPy report damage in many ways
            raise damaged(path, error) from error
    if header.get("format") != FORMAT:
        raise _foreign(path)
    raise ValueError(
        f"{path!r} has format version {header.get('version')!r}, from a newer fastapprox. This one "
        f"reads versions up to {VERSION}: upgrade it."
    )


def damaged(path: str, error: Exception) -> ValueError:
    """The error for a file of ours that cannot be read."""
    reason = f"it lacks {error}" if isinstance(error, KeyError) else error
    return ValueError(f"{path!r} is truncated or damaged ({reason}). Copy or save it again.")


def _foreign(path: str) -> ValueError:
    return ValueError(f"{path!r} is not a fastapprox file. Pass one that Posterior.save wrote.")


def _header(archive: zipfile.ZipFile, info: zipfile.ZipInfo | None, size: int) -> dict[str, Any]:
    """The JSON header, or nothing if another program made the archive."""
    if info is None:
        return {}
    with archive.open(info) as member:
        if b"'|u1'" not in member.read(128):  # the type of its entries, in the .npy preamble
            return {}
    text = _array(archive, info, size).tobytes()
    return json.loads(text) if text.startswith(b"{") else {}


def _array(archive: zipfile.ZipFile, info: zipfile.ZipInfo, size: int) -> Array:
    """Check what an array claims to be before NumPy allocates it."""
    with archive.open(info) as member:
        if npy.read_magic(member) != (1, 0):
            raise ValueError(f"{info.filename} is not in version 1.0 of the .npy format")
        shape, _, dtype = npy.read_array_header_1_0(member)
        if dtype.kind not in "biuf":
            raise ValueError(f"{info.filename} holds {dtype} values, not numbers")
        claimed = math.prod(shape) * dtype.itemsize
        if claimed > size or claimed != info.file_size - member.tell():
            raise ValueError(
                f"{info.filename} claims {claimed:,} bytes for an array of shape {shape}, "
                "which is not what the file holds"
            )
        member.seek(0)
        return npy.read_array(member, allow_pickle=False)
