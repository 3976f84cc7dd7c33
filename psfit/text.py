"""Showing users' text so that it stays text."""


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a terminal does not obey them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
