"""Array routines, called as ``kernels.name(...)``.

Each is specified by its NumPy form in `reference` and has a Numba form in `compiled`. Numba is
used unless it cannot be imported or ``PSFIT_KERNELS=numpy`` is set. Those that a GPU runs too are
in `cuda`, and are called as ``device.kernels.name(...)``.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from psfit.kernels.reference import *  # noqa: F403

_active: str | None = None


def use(name: str | None = None) -> str:
    """Bind the kernels of "numba" or "numpy" (by default the best there is) and return its name."""
    global _active
    name = name or os.environ.get("PSFIT_KERNELS") or "numba"
    if name not in ("numba", "numpy"):
        raise ValueError(f"PSFIT_KERNELS must be 'numba' or 'numpy', not {name!r}")
    module = reference = import_module("psfit.kernels.reference")
    if name == "numba":
        try:
            module = import_module("psfit.kernels.compiled")
        except ImportError:
            name = "numpy"
    globals().update({kernel: getattr(module, kernel) for kernel in reference.__all__})
    _active = name
    return name


def backend() -> str:
    """The name of the kernels in use."""
    return _active or use()


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in import_module("psfit.kernels.reference").__all__:
            use()
            return globals()[name]
        raise AttributeError(f"module 'psfit.kernels' has no attribute {name!r}")
