"""Writing the pictures of ``--plot``."""

import warnings
from io import BytesIO
from pathlib import Path
from typing import Any

from psfit.cli.terminal import note
from psfit.io.atomic import require_writable, write_bytes


def require_folder(folder: str) -> None:
    """Raise an OSError now if the folder can be neither written nor made."""
    path = Path(folder)
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"--plot needs a folder, but {path} is a file")
    require_writable(path / "path.png" if path.exists() else path)


def write_figures(folder: str, subjects: dict[str, Any], k: int | None = None) -> None:
    """Draw each subject by the plot of that name. `k` is a size to mark on a path."""
    from matplotlib.figure import Figure

    from psfit import plots

    Path(folder).mkdir(exist_ok=True)
    for name, subject in subjects.items():
        figure, image = Figure(figsize=(7.5, 5.0), layout="constrained"), BytesIO()
        options = {"k": k} if name == "path" else {}
        getattr(plots, f"plot_{name}")(subject, ax=figure.subplots(), **options)
        with warnings.catch_warnings(action="ignore"):  # a name with letters that the font lacks
            figure.savefig(image, format="png", dpi=130)
        write_bytes(Path(folder) / f"{name}.png", image.getvalue())
    note(f"wrote {', '.join(f'{name}.png' for name in subjects)} in {folder}")
