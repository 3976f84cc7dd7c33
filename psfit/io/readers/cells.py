"""What a cell's text means: a number, a date, a missing value or a word."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from psfit.io.readers.files import BREAK

MISSING = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null", "<NA>", "\\N", "?")
#: These can be real categories, so they are missing only among numbers.
MISSING_NUMBER = (
    *("na", "Na", "N/a", "n.a.", "N.A.", "Null", "None", "none", "missing", "Missing", "MISSING"),
    *("-", "--", ".", "\N{EN DASH}", "\N{EM DASH}", "-nan", "-NaN"),
)
_SPACES = (
    " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
)
_OTHER = {".": ",", ",": "."}


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{grouping}]\d{{3}})+"
    digits = rf"(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"[-+\N{{MINUS SIGN}}]?(?:(?:{digits})(?:e[-+]?\d+)?|inf(?:inity)?)", re.I)


# By decimal mark.
_NUMBERS = {mark: _pattern(mark, _OTHER[mark] + _SPACES) for mark in _OTHER}
_UNGROUPED = {mark: _pattern(mark, _SPACES) for mark in _OTHER}
_PLAIN = {
    mark: str.maketrans({mark: ".", "\N{MINUS SIGN}": "-"} | dict.fromkeys(other + _SPACES))
    for mark, other in _OTHER.items()
}
# In any language of Excel, in LibreOffice, and in a column too narrow for its number.
_FAILED_FORMULA = r"#[^\s#a-z]{3,}[!?]|Err:\d{3}|#{3,}"
_SIGNS = "$€£¥₹₩₽%"
_AMOUNT = re.compile(
    rf"[-+(]?(?:[{_SIGNS}]\s?)?[-+(]?\d[\d.,{_SPACES}]*[{_SIGNS}]?\)?"
    rf"|\d[\d.,]*[.,]\d+-|{_FAILED_FORMULA}"
)
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_MONTH = r"[^\W\d_]{3,9}\.?"
_ANY_DATE = re.compile(
    rf"(?:\d{{4}}\D\d\d?\D\d\d?\D?|\d\d?([-/.]) ?\d\d?\1 ?(?:\d\d){{1,2}}"
    rf"|\d\d?\.?[- ]?{_MONTH}[- ]?(?:\d\d){{1,2}}|{_MONTH} \d\d?, \d{{4}})(?:,?[T ]\d\d?:\d\d.*)?"
)


def trimmed(cell: str) -> str:
    """Without the spaces around it, or the quotes that a space kept from being seen as such."""
    bare = cell.replace(BREAK, "\n").strip("\0").strip()
    if cell[:1].isspace() and len(bare) > 1 and bare[0] == bare[-1] == '"':
        bare = bare[1:-1].replace('""', '"').strip()
    return bare.replace("\r\n", "\n").replace("\r", "\n")


def is_number(cell: str) -> bool:
    """Whether it is one under either decimal mark."""
    return bool(_NUMBERS["."].fullmatch(cell) or _NUMBERS[","].fullmatch(cell))


def is_amount(cell: str) -> bool:
    """Whether it is meant as a number, be it in a form that is not read, like $5 or #DIV/0!."""
    narrow = cell if cell.isascii() else cell.translate(_FULL_WIDTH)
    return is_number(cell) or bool(_AMOUNT.fullmatch(narrow) and not is_like_date(cell))


def is_like_date(cell: str) -> bool:
    """Whether it is meant as a date, be it in a form that is not read, like 01/02/2024."""
    return bool(_ANY_DATE.fullmatch(cell))


def evidence(cells: Iterable[str]) -> tuple[Counter[str], dict[str, str]]:
    """How many cells prove each decimal mark; and by mark, one like 1,234 that proves nothing."""
    votes, doubtful = Counter[str](), dict[str, str]()
    for cell in cells:
        if "." in cell or "," in cell:
            fitting = [mark for mark in _OTHER if _NUMBERS[mark].fullmatch(cell)]
            if len(fitting) == 2:
                doubtful.setdefault("." if "." in cell else ",", cell)
            else:
                votes.update(fitting)
    return votes, doubtful


@dataclass(frozen=True)
class Spelling:
    """How a file writes numbers and missing values."""

    decimal: str
    #: Whether that is known, so that the other mark can be taken to group thousands.
    proven: bool
    missing: frozenset[str]
    missing_number: frozenset[str]

    @classmethod
    def of(cls, decimal: str, proven: bool, na_values: Sequence[str], usual: bool) -> "Spelling":
        """`na_values` are missing, also with more decimal zeros, and so are the `usual` ones."""
        anywhere = {"", *na_values, *(MISSING if usual else ())}
        for whole in filter(None, (re.fullmatch(r"(-?\d+)(?:[.,]0*)?", x) for x in na_values)):
            anywhere |= {whole[1], *(whole[1] + decimal + "0" * count for count in range(1, 19))}
        among_numbers = anywhere.union(MISSING_NUMBER if usual else ())
        return cls(decimal, proven, frozenset(anywhere), frozenset(among_numbers))

    def number(self, cell: str) -> float | None:
        """A trimmed cell's value: NaN if it is missing, and None if it is a word."""
        if cell in self.missing_number:
            return float("nan")
        if not (_NUMBERS if self.proven else _UNGROUPED)[self.decimal].fullmatch(cell):
            return None
        return float(cell.translate(_PLAIN[self.decimal]))
