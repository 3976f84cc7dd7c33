"""Writing users' text so that it stays text."""

import sys


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a terminal does not obey them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def note(message: str) -> None:
    """Print a line on standard error."""
    print(f"psfit: {printable(message)}", file=sys.stderr)


def spreadsheet_safe(text: str) -> str:
    """`text` behind an apostrophe if a spreadsheet would run it as a formula."""
    if not text.startswith(("=", "+", "-", "@", "\t", "\r")):
        return text
    try:
        float(text)
    except ValueError:
        return f"'{text}"
    return text
