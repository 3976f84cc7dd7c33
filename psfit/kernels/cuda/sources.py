"""The CUDA sources, and the kernels in each."""

from pathlib import Path

_REAL = ("float", "double")
_SMALL = ("signed char", "unsigned char", "short", "unsigned short")
_REAL_AND_INDEX = tuple(f"{real}, {index}" for real in _REAL for index in ("int", "long long"))
_SELECTING = "short_runs", "long_runs", "digit_counts", "count_ties", "above_threshold"

#: For each .cu file, its kernels and the template arguments that they take.
FILES = {
    "dense": (("dense_moments", "dense_products", "dense_times", "gather"), _REAL + _SMALL),
    "sparse": (("sparse_moments", "sparse_spread"), _REAL_AND_INDEX),
    "losses": (("logistic_rows",), _REAL),
    "projection": (("l0_proximal", "bilinear_step"), _REAL),
    "thresholds": ((*_SELECTING, "reflect", "advance"), ("float",)),
}
OPTIONS = ("-std=c++17",)


def source(file: str) -> str:
    """The text to compile. The header is pasted in, so that CuPy's cache sees it change."""
    folder = Path(__file__).parent
    return "\n".join((folder / name).read_text("utf-8") for name in ("common.cuh", f"{file}.cu"))


def instances(file: str) -> tuple[str, ...]:
    """Every kernel of a file in every type, such as ``gather<float>``."""
    names, types = FILES[file]
    return tuple(f"{name}<{arguments}>" for name in names for arguments in types)
