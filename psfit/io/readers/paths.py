"""The files that some paths, folders or patterns mean."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from psfit.io.readers import delta

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_DATA_SUFFIXES = {"csv", "tsv", "libsvm", "svm", "parquet", "pq", "npy", "npz", "h5", "hdf5"}
# These count only in a folder without the others, since workbooks often lie beside their exports.
_MORE_SUFFIXES = {"feather", "arrow", "arrows", "ipc", "xlsx", "xlsm", "xlsb", "xls", "ods"}
_BESIDE_BED = (".bim", ".fam", ".log")


def files_in(paths: Paths, notes: list[str] | None = None) -> list[str]:
    """The files of some paths, folders or patterns. Within each, part-2 comes before part-10.

    What is passed over is added to `notes`.
    """
    if hasattr(paths, "read"):
        raise ValueError("give the path of a file, and not an open file")
    files: list[str] = []
    for path in _listed(paths):
        # PLINK names its three files by their stem.
        found = [*filter(os.path.exists, [path, f"{path}.bed"])][:1]
        found = found or glob.glob(path, recursive=True)
        if not found:
            raise FileNotFoundError(f"{path}: no such file")
        notes = [] if notes is None else notes
        found = [file for each in found for file in _expanded(each, notes)]
        found = found if os.path.isfile(path) else _current(found, notes)
        if not found:
            raise FileNotFoundError(f"{path} holds no file")
        files += sorted(found, key=_in_natural_order)
    stems = {file.removesuffix(".bed") for file in files if file.endswith(".bed")}
    files = [file for file in files if not (file[:-4] in stems and file[-4:] in _BESIDE_BED)]
    if not files:
        raise ValueError("no file was named")
    if len(set(map(os.path.realpath, files))) < len(files):
        raise ValueError("a file is named twice, so its rows would count twice")
    if not (filled := list(filter(_has_content, files))):
        raise ValueError(f"{files[0]} is empty")
    return filled


def _listed(paths: Any) -> list[str]:
    return list(map(os.fsdecode, [paths] if isinstance(paths, str | os.PathLike) else paths))


def partitions_of(paths: Paths, files: list[str]) -> dict[str, dict[str, str | None]]:
    """The columns in folders named like ``year=2024``: for each, its value in each file.

    Folders count if they are below one in `paths`, or below the one that all the files share.
    """
    named = [*filter(os.path.isdir, _listed(paths)), *map(os.path.dirname, files)]
    top, columns = (
        os.path.commonpath(list(map(os.path.abspath, named))),
        defaultdict[str, Any](dict),
    )
    for file in files:
        for folder in Path(os.path.relpath(file, top)).parts[:-1]:
            name, equals, value = map(unquote, folder.partition("="))
            if name and equals:
                columns[name][file] = None if value in ("", "__HIVE_DEFAULT_PARTITION__") else value
    return dict(columns)


def _current(files: list[str], notes: list[str]) -> list[str]:
    """Without those that belong to an earlier version of a Delta table."""
    whole = {file: Path(os.path.abspath(file)) for file in files}
    for folder in sorted({folder for file in whole.values() for folder in file.parents}):
        if any((folder / delta.LOG).glob("0*")):
            current = delta.current_files(folder)
            kept = [f for f in files if whole[f] in current or folder not in whole[f].parents]
            if count := len(files) - len(kept):
                notes.append(f"skipped {count:,} of the files, by the Delta log in {folder}")
            files = kept
        elif (folder / ".hoodie").is_dir() or any(folder.glob("metadata/*.metadata.json")):
            notes.append(
                f"{folder} is an Iceberg or Hudi table, whose log psfit does not read. If rows "
                "were ever changed or deleted there, export it as Parquet first"
            )
    return files


def _has_content(path: str) -> bool:
    return os.path.getsize(path) > 16 or bool(Path(path).read_bytes().strip(b"\r\n \xef\xbb\xbf"))


def _expanded(path: str, notes: list[str]) -> list[str]:
    if os.path.isfile(path):
        return [path]
    if not os.path.isdir(path):
        raise ValueError(f"{path} is not a regular file")
    # Excel and writers of shards mark their own bookkeeping, such as _SUCCESS, in this way.
    shown = [
        file
        for file in Path(path).rglob("*")
        if file.is_file()
        and not any(part.startswith((".", "_", "~$")) for part in file.relative_to(path).parts)
    ]
    if any(file.suffix == ".bed" and file.with_suffix(".bim").exists() for file in shown):
        return [str(file) for file in shown if file.suffix == ".bed"]
    data = [file for file in shown if suffixes_of(str(file)) & _DATA_SUFFIXES]
    data = data or [file for file in shown if suffixes_of(str(file)) & _MORE_SUFFIXES]
    if data and (others := sorted(set(shown) - set(data))):
        more = f" and {len(others) - 1} more" * (len(others) > 1)
        notes.append(f"skipped {others[0]}{more}, since other files there are named like data")
    return list(map(str, data or shown))


def suffixes_of(path: str) -> set[str]:
    """Such as csv and gz, in lower case."""
    return set(os.path.basename(path).lower().split(".")[1:])


def _in_natural_order(path: str) -> list[Any]:
    return [(int(digits or 0), rest) for digits, rest in re.findall(r"([0-9]*)([^0-9]*)", path)]
