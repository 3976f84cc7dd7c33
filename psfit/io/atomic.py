"""Writing a file whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path


def require_writable(path: str | os.PathLike[str], sparing: Iterable[str] = ()) -> None:
    """Raise an OSError now for a path that cannot be written, or that is one of `sparing`."""
    target = Path(path)
    if target.is_file() and any(
        os.path.exists(other) and target.samefile(other) for other in sparing
    ):
        raise FileExistsError(f"cannot write {target}: it is an input of this command")
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {target}: it is a folder")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {target}: there is no folder {target.parent}")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise PermissionError(f"cannot write {target}: permission denied")


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """`write_bytes` of UTF-8."""
    write_bytes(path, text.encode())


def write_bytes(path: str | os.PathLike[str], content: bytes) -> None:
    """Replace the file in one step, so that a crash or a full disk leaves the old one intact."""
    require_writable(path)
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device
        Path(path).write_bytes(content)
        return
    target = Path(path).resolve()
    draft = target.with_name(f".psfit-{secrets.token_hex(6)}.tmp")
    try:
        with open(draft, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
