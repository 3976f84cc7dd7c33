"""Telling a file's format."""

import os
import re

from psfit.io.readers.files import TextFile, members_of
from psfit.io.readers.paths import suffixes_of

_SIGNATURES = {
    b"PAR1": "parquet",
    b"ARROW1": "feather",
    b"FEA1": "feather",
    b"\xff\xff\xff\xff": "feather",  # Arrow's stream
    b"\x93NUMPY": "npy",
    b"\xd0\xcf\x11\xe0": "excel",
    b"\x6c\x1b": "plink",
    b"PK\x03\x04": "zip",
}
_NUMBER = rb"[-+]?[\d.,]+(?:[eE][-+]?\d+)?"
_LIBSVM_LINE = re.compile(rb"\s*%b(?:\s+(?:qid|\d+) ?: ?%b)+\s*(?:#.*)?" % (_NUMBER, _NUMBER))
_MARKUP = re.compile(rb'\s*(?:<(?:\?xml|!doctype|html|table)|\[?\s*\{\s*(?:"[^"]*"\s*:))', re.I)


def format_of(path: str, encoding: str | None) -> str:
    """One of `options.FORMATS`, judged by the content."""
    with open(path, "rb") as file:
        head = file.read(256)
        kind = next((kind for mark, kind in _SIGNATURES.items() if head.startswith(mark)), None)
        # HDF5 may begin after a user block, whose size is a power of two.
        for offset in (0, *(1 << n for n in range(9, os.path.getsize(path).bit_length()))):
            file.seek(offset)
            if not kind and file.read(8) == b"\x89HDF\r\n\x1a\n":
                return "hdf5"
    if kind == "zip":
        members = members_of(path)
        if {"[Content_Types].xml", "mimetype"} & set(members):
            return "excel"
        if members and members[0].endswith(".npy"):
            return "npz"
    elif kind:
        return kind
    if _MARKUP.match(head):
        raise ValueError(f"{path} is JSON, HTML or XML, which psfit does not read: save it as CSV")
    if suffixes := suffixes_of(path) & {"csv", "tsv", "libsvm", "svm"}:
        return "libsvm" if suffixes & {"libsvm", "svm"} else "csv"
    lines = list(filter(bytes.strip, TextFile.at(path, encoding).head()[0]))[:50]
    n_fitting = sum(bool(_LIBSVM_LINE.fullmatch(line.rstrip())) for line in lines)
    return "libsvm" if 2 * n_fitting > len(lines) else "csv"
