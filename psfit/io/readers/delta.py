"""Delta Lake tables, whose folders keep the files of earlier versions beside the current ones."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from psfit.io.readers.files import named_damage

LOG = "_delta_log"


def current_files(table: Path) -> set[Path]:
    """Those that the log has added, and not removed since."""
    added, mapping = dict[str, Any](), None
    with named_damage(str(table / LOG), json.JSONDecodeError, KeyError):
        for actions in _versions(table / LOG):
            # A version may remove a file and add it again, in any order.
            for action in sorted(actions, key=lambda action: bool(action.get("add"))):
                if entry := action.get("add"):
                    added[unquote(entry["path"])] = entry.get("deletionVector")
                elif entry := action.get("remove"):
                    added.pop(unquote(entry["path"]), None)
                elif entry := action.get("metaData"):
                    mapping = dict(entry.get("configuration") or {}).get("delta.columnMapping.mode")
    if any(added.values()) or mapping not in (None, "none"):
        raise ValueError(
            f"{table} is a Delta table with deletion vectors or column mapping, which psfit does "
            "not read: export it as Parquet"
        )
    for name in (name for name in added if not (table / name).is_file()):
        raise FileNotFoundError(f"the Delta table {table} lacks its file {name}")
    return {table / name for name in added}


def _versions(log: Path) -> Iterator[list[dict[str, Any]]]:
    """The actions of the last checkpoint, and of each version after it."""
    import pyarrow.parquet as pq

    checkpoints = list(log.glob("*.checkpoint*.parquet"))
    last = max((int(file.name[:20]) for file in checkpoints), default=-1)
    for file in (file for file in checkpoints if int(file.name[:20]) == last):
        yield (actions := pq.ParquetFile(file).read().to_pylist())
        for entry in filter(None, (action.get("sidecar") for action in actions)):
            yield pq.ParquetFile(log / "_sidecars" / Path(entry["path"]).name).read().to_pylist()
    later = sorted(f for f in log.glob("*.json") if f.stem.isdecimal() and int(f.stem) > last)
    for version, file in enumerate(later, last + 1):
        if int(file.stem) != version:
            raise ValueError(f"the Delta log {log} lacks version {version}: export it as Parquet")
        yield [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]
