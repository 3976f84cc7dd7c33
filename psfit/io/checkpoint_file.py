"""A checkpoint's file: JSON and two arrays in a zip. docs/formats.md describes it."""

import json
import math
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from psfit.comm.base import Traffic
from psfit.io.atomic import replacing
from psfit.io.versions import header_of, require_version
from psfit.solvers.result import Compact, Result, Status, Step

FORMAT = "psfit-checkpoint"
VERSION = 1
_HEADER = "checkpoint.json"
# All that a file can ask to have built.
_ARRAYS = {"floats": np.dtype("<f8"), "integers": np.dtype("<i8")}
_RECORDS: dict[str, Any] = {kind.__name__: kind for kind in (Compact, Result, Step, Traffic)}


@dataclass(frozen=True, eq=False)
class Saved:
    """The contents of a checkpoint."""

    #: JSON values that the run must share to go on from it, by the words for them in a message.
    identity: dict[str, Any]
    seed: int
    #: Whether the run ended by itself, and not at a limit or by a signal.
    finished: bool
    #: A `CheckpointState`'s.
    entries: dict[str, Any]


def write_checkpoint(saved: Saved, path: str | os.PathLike[str]) -> None:
    """Write it atomically."""
    arrays: dict[str, list[np.ndarray]] = {name: [] for name in _ARRAYS}
    lengths = dict.fromkeys(_ARRAYS, 0)

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            kind = "floats" if value.dtype.kind == "f" else "integers"
            arrays[kind].append(value)
            lengths[kind] += value.size
            return {kind: [lengths[kind] - value.size, value.shape]}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if isinstance(value, dict):
            return {"dict": {key: plain(item) for key, item in value.items()}}
        if type(value).__name__ in _RECORDS:
            parts = {field.name: plain(getattr(value, field.name)) for field in fields(value)}
            return {type(value).__name__: parts}
        if isinstance(value, Status):
            return {"Status": str(value)}
        return value.item() if isinstance(value, np.generic) else value

    header = header_of(FORMAT, VERSION) | vars(saved) | {"entries": plain(saved.entries)}
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        # Undated, so that a batch script can tell by a checksum whether a run has added anything.
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header))
        for kind, dtype in _ARRAYS.items():
            with archive.open(kind, "w", force_zip64=True) as member:
                for array in arrays[kind]:
                    member.write(array.astype(dtype, copy=False).tobytes())


def read_checkpoint(path: str | os.PathLike[str], *, with_entries: bool = True) -> Saved:
    """A damaged file, or one from a later version, raises a ValueError. No code in it is run.

    The entries are nearly all of a large file, and are left unread unless they are wanted.
    """
    name, entries = os.fspath(path), {}
    with open(path, "rb") as file:
        if file.read(30 + len(_HEADER))[30:] != _HEADER.encode():  # the first member's name
            raise ValueError(f"{name} is not a psfit checkpoint, or is damaged")
        with _named_damage(name):
            archive = zipfile.ZipFile(file)
            header = json.loads(archive.read(_HEADER))
            version = header["version"] if header["format"] == FORMAT else None
        require_version(f"{name} has checkpoint", version, VERSION)
        with _named_damage(name), archive:
            if with_entries:
                arrays = {k: np.frombuffer(archive.read(k), t) for k, t in _ARRAYS.items()}
                entries = dict(_built(header["entries"], arrays))
            identity, finished = _upgraded(header["identity"]), bool(header["finished"])
            return Saved(identity, int(header["seed"]), finished, entries)


@contextmanager
def _named_damage(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zipfile alone has six kinds
        raise ValueError(
            f"{name} is a damaged psfit checkpoint ({error!s:.200}). Delete it to start afresh"
        ) from error


def _upgraded(identity: dict[str, Any]) -> dict[str, Any]:
    if identity.get("solver") == "DiHOA":
        identity.pop("the solver's master", None)  # in early files, where it could only be "scip"
    return identity


def _built(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return [_built(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in arrays:
        start, shape = content
        return arrays[kind][start : start + math.prod(shape)].reshape(shape).copy()
    if kind == "Status":
        return Status(content)
    parts = {key: _built(item, arrays) for key, item in content.items()}
    return parts if kind == "dict" else _RECORDS[kind](**parts)
