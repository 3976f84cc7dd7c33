"""The checkpoint of `prune`: a folder with a file for each block. docs/formats.md describes it."""

import os
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from psfit.comm.base import Communicator
from psfit.io.atomic import remove_drafts, replacing, require_writable
from psfit.torch import saving

_KIND = "pruned-block"


def checksum(tensors: Iterable[Any]) -> int:
    """Of their bytes, which for a tensor on a GPU visit the host."""
    total = 0
    for tensor in tensors:
        own = tensor.detach().cpu().to_dense().reshape(-1)
        own = own if own.stride() == (1,) else own.clone(memory_format=torch.contiguous_format)
        total = zlib.crc32(own.view(torch.uint8).numpy(), total)
    return total


class BlockFiles:
    """Rank 0 alone reads and writes them. Making it and its methods are collective."""

    def __init__(self, folder: Any, identity: dict[str, Any], comm: Communicator) -> None:
        self._identity, self._comm = identity, comm
        with comm.agreed():
            if not isinstance(folder, str | os.PathLike):
                raise ValueError(f"checkpoint must be the path of a folder, not {folder!r:.60}")
            self._folder = Path(folder)
            if comm.rank == 0:
                if self._folder.is_file():
                    raise NotADirectoryError(f"checkpoint must be a folder, but {folder} is a file")
                self._folder.mkdir(parents=True, exist_ok=True)
                require_writable(self._path(0))

    def read(self, place: int) -> dict[str, Any] | None:
        """What was written for a block, if anything."""
        return self._comm.from_rank_0(lambda: self._read(self._path(place)))

    def write(self, place: int, values: dict[str, Any]) -> None:
        """Whole or not at all."""
        with self._comm.agreed():
            if self._comm.rank == 0:
                remove_drafts(self._path(place))
                # A weight may be a view, with which all of its storage would be saved.
                weights = {name: w.to("cpu", copy=True) for name, w in values["weights"].items()}
                with replacing(self._path(place)) as file:
                    state = saving.packed(_KIND, self._identity, values | {"weights": weights})
                    torch.save(state, file)

    def _path(self, place: int) -> Path:
        return self._folder / f"block-{place:04}.pt"

    def _read(self, path: Path) -> dict[str, Any] | None:
        if not path.exists():
            return None
        try:
            with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
                if archive.testzip():
                    raise ValueError("a checksum is wrong")
            state = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:
            raise ValueError(
                f"{path} is damaged ({error!s:.100}). Delete it, and that block is pruned again"
            ) from error
        try:
            return saving.unpacked(_KIND, self._identity, state)
        except ValueError as error:
            raise ValueError(f"cannot resume from {path}: {error}") from error
