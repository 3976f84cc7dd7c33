"""Writing users' text so that it stays text."""

import logging
import re
import sys

from psfit.text import printable

# Some spreadsheets skip leading blanks, and some take the full-width signs for the usual ones.
_FORMULA = re.compile(r"\s*[-=+@\t\r\n\uff0d\uff1d\uff0b\uff20]")


def show(*items: object) -> None:
    """Print results on standard output, spelling out any letter that it cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    print("\n\n".join(map(str, items)).encode(encoding, "backslashreplace").decode(encoding))


def note(message: str) -> None:
    """Print a line on standard error."""
    print(f"psfit: {printable(message)}", file=sys.stderr)


class Notes(logging.Handler):
    """Prints what the library logs as notes."""

    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def spreadsheet_safe(text: str) -> str:
    """`text` behind an apostrophe if a spreadsheet would run it as a formula."""
    if not _FORMULA.match(text):
        return text
    return text if re.fullmatch(r"[-+]\d*\.?\d+(e[-+]?\d+)?", text) else f"'{text}"


def text_cell(text: str) -> str:
    """A name that no spreadsheet runs. Dropping one leading apostrophe, if any, gives it back."""
    return f"'{text}" if text.startswith("'") or _FORMULA.match(text) else text
