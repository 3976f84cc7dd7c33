"""What a user can say about files."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from psfit.io.readers.cells import Spelling
from psfit.kernels.memory import bytes_in
from psfit.problems.checks import require_choice, require_flag, require_integer

FORMATS = ("csv", "excel", "libsvm", "parquet", "feather", "npy", "npz", "hdf5", "plink")
#: Those whose cells are typed by hand, and may be titles or words for a missing value.
WRITTEN = ("csv", "excel")
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
# The options that mean nothing for the other formats.
_SUITED = {
    "delimiter": ("csv",),
    "sheet": ("excel",),
    "na_values": (*WRITTEN, "plink"),
    "default_na": (*WRITTEN, "plink"),
    "header": WRITTEN,
    "decimal": (*WRITTEN, "libsvm"),
    "skip_rows": (*WRITTEN, "libsvm"),
    "encoding": tuple(kind for kind in FORMATS if kind != "excel"),
    "transpose": tuple(kind for kind in FORMATS if kind not in ("libsvm", "plink")),
    "covariates": ("plink",),
    "first_index": ("libsvm",),
    "n_features": ("libsvm",),
}


@dataclass(frozen=True, kw_only=True)
class Reading:
    """`psfit.read` documents these. None leaves a thing to be found from the file."""

    format: str | None = None
    columns: Sequence[str] | None = None
    transpose: bool = False
    sheet: str | int | None = None
    covariates: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None
    header: bool = True
    na_values: Sequence[str] = ()
    default_na: bool = True
    first_index: int | None = None
    n_features: int | None = None
    missing: str = "keep"
    max_memory: Any = None

    def __post_init__(self) -> None:
        choices = {"format": FORMATS, "decimal": (".", ",")}
        for name, allowed in choices.items():
            if getattr(self, name) is not None:
                require_choice(name, getattr(self, name), allowed)
        for name in ("skip_rows", "first_index", "n_features"):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name))
        if self.first_index not in (None, 0, 1):
            raise ValueError(f"first_index must be 0 or 1, not {self.first_index!r}")
        if not isinstance(self.sheet, str | None):
            require_integer("sheet", self.sheet)
        require_choice("missing", self.missing, ("keep", "error", "drop", "impute"))
        for name in ("header", "default_na", "transpose"):
            require_flag(name, getattr(self, name))
        if (mark := self.separator) is not None and not (
            len(mark) == 1 and mark.isascii() and mark not in '"\r\n\0'
        ):
            raise ValueError(f"delimiter must be one character, or 'tab', not {self.delimiter!r}")
        if self.encoding is not None:
            try:
                b"".decode(codecs.lookup(self.encoding).name), "a".encode(self.encoding)
            except LookupError:
                raise ValueError(f"there is no text encoding named {self.encoding!r}") from None
        self.budget()

    @property
    def separator(self) -> str | None:
        """The delimiter as a character."""
        return self.delimiter and _DELIMITER_NAMES.get(self.delimiter, self.delimiter)

    @property
    def missing_numbers(self) -> frozenset[str]:
        """What stands for a missing number, under either decimal mark."""
        spellings = (Spelling.of(mark, False, self.na_values, self.default_na) for mark in ".,")
        return frozenset().union(*(spelling.missing_number for spelling in spellings))

    def budget(self) -> float | None:
        """`max_memory` in bytes."""
        return None if self.max_memory is None else bytes_in("max_memory", self.max_memory)

    def require_suited(self, kind: str, path: str) -> None:
        """Refuse an option that would do nothing."""
        for name, kinds in _SUITED.items():
            if kind not in kinds and getattr(self, name) != getattr(Reading, name):
                raise ValueError(
                    f"{name} applies to {', '.join(kinds)} files, but {path} is read as {kind}"
                )
