"""A titled table with some facts below it, as text or HTML."""

import html
from dataclasses import dataclass, field

from psfit.text import printable


@dataclass(frozen=True, repr=False)
class Summary:
    """Print it, or show it in a notebook. Names in it are always treated as text."""

    title: str
    header: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)
    #: The positions of the columns that hold words, and not numbers.
    worded: tuple[int, ...] = (0,)

    def __repr__(self) -> str:
        blocks = [printable(self.title)]
        if self.header:
            table = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            lines = [
                "   ".join(
                    cell.ljust(width) if place in self.worded else cell.rjust(width)
                    for place, (cell, width) in enumerate(zip(row, widths, strict=True))
                ).rstrip()
                for row in table
            ]
            blocks.append("\n".join([lines[0], "-" * max(map(len, lines)), *lines[1:]]))
        if self.facts:
            blocks.append(
                "\n".join(f"{name:<10} {printable(fact)}" for name, fact in self.facts.items())
            )
        return "\n\n".join(blocks)

    def _repr_html_(self) -> str:
        def line(tag: str, cells: list[str], worded: tuple[int, ...]) -> str:
            sides = ("left" if place in worded else "right" for place in range(len(cells)))
            parts = (
                f'<{tag} style="text-align:{side}">{_inert(cell)}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )
            return f"<tr>{''.join(parts)}</tr>"

        head = line("th", self.header, self.worded)
        body = "".join(line("td", row, self.worded) for row in self.rows)
        facts = "".join(line("td", list(pair), (0, 1)) for pair in self.facts.items())
        tables = [f"<thead>{head}</thead><tbody>{body}</tbody>" * bool(self.header), facts]
        content = "".join(f"<table>{table}</table>" for table in tables if table)
        # These classes keep a notebook from reading dollar signs as mathematics.
        opening = '<div class="tex2jax_ignore mathjax_ignore">'
        return f"{opening}<p><b>{_inert(self.title)}</b></p>{content}</div>"


def _inert(text: str) -> str:
    return html.escape(printable(text))


class Summarised:
    """Shows itself as its summary."""

    def summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
