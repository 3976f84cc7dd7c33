"""A sheet of a workbook, which calamine reads, as the CSV file that it would be saved as."""

import csv
import re
import zipfile
from datetime import time, timedelta
from io import BytesIO, StringIO
from itertools import chain
from typing import Any

from psfit.io.names import some_of
from psfit.io.readers.files import BREAK, TextFile, named_damage
from psfit.io.readers.head import TITLES
from psfit.io.readers.source import Request
from psfit.io.table import level_name

#: Stands for a formula that a program wrote, and that no spreadsheet has calculated since.
UNCALCULATED = "#UNCALCULATED!"
# calamine gives those, and failed formulas, as empty cells, which would pass for missing values.
_FAILED_FORMULAS = {
    rb"""(<(?:\w+:)?c [^>]*?\bt=["'])e(?=["'])""": rb"\1str",
    rb'office:string-value="" (?=calcext:value-type="error")': b"",
    rb'(<c r="\w+")(?: s="\d+")?><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>': (
        rb'\1 t="str"><v>%b</v></c>' % UNCALCULATED.encode()
    ),
}


def sheet_of(path: str, request: Request) -> TextFile:
    """The sheet that is asked for, or else the first that has a wanted name, or any cell."""
    import python_calamine as calamine

    with named_damage(path, calamine.CalamineError):
        try:
            book = calamine.CalamineWorkbook.from_filelike(_with_failed_formulas(path))
        except calamine.PasswordError:
            raise ValueError(f"{path} is protected by a password: save it without") from None
        sheets = [s for s in book.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
        sheets.sort(key=lambda sheet: sheet.visible != calamine.SheetVisibleEnum.Visible)
        names, asked = [sheet.name for sheet in sheets], request.reading.sheet
        if not isinstance(asked, str | None) and asked < len(book.sheet_names):
            asked = book.sheet_names[asked]
        if asked is not None and asked not in names:
            raise ValueError(f"{path} has no sheet named {asked!r}, only {some_of(names)}")
        tried = (s for s in map(book.get_sheet_by_name, [asked] if asked else names) if s.start)
        if not (sheet := next(tried, None)):
            raise ValueError(f"{path} has no rows" + f" in the sheet {asked!r}" * bool(asked))
        naming = (s for s in chain([sheet], tried) if _has_any(s, request))
        sheet = next(naming, sheet) if request.wanted else sheet
        rows = sheet.to_python(skip_empty_area=False)
    if asked is None and (others := [name for name in names if name != sheet.name]):
        said = f"read the sheet {sheet.name!r} of {path}; --sheet chooses {some_of(others)}"
        request.remark(said, path)
    if any(isinstance(cell, time | timedelta) for row in rows for cell in row):
        request.remark(f"read the durations and times of day in {path} as days", path)
    decimal, text, margin = request.reading.decimal or ".", StringIO(), (sheet.start or (0, 0))[1]
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([_written(cell, decimal) for cell in row[margin:]] for row in rows)
    return TextFile(path, content=text.getvalue().encode(), unit="row", typed=True)


def _has_any(sheet: Any, request: Request) -> bool:
    """Whether a wanted name is where a header may be."""
    rows = sheet.to_python(nrows=None if request.reading.transpose else TITLES)
    return any(_written(cell, ".").strip() in request.wanted for row in rows for cell in row)


def _with_failed_formulas(path: str) -> BytesIO:
    with open(path, "rb") as file:
        given = BytesIO(file.read())
    if not given.getvalue().startswith(b"PK"):
        return given
    with zipfile.ZipFile(given) as old, zipfile.ZipFile(copy := BytesIO(), "w") as new:
        if any(name.startswith(("word/", "ppt/")) for name in old.namelist()):
            raise ValueError(f"{path} is a document, and no workbook: save its table as CSV")
        for name in dict.fromkeys(old.namelist()):
            content = old.read(name)
            for pattern, marked in (
                _FAILED_FORMULAS.items() if b">#" in content or b"<f>" in content else ()
            ):
                content = re.sub(pattern, marked, content)
            new.writestr(name, content)
    copy.seek(0)
    return copy


def _written(cell: Any, decimal: str) -> str:
    if isinstance(cell, time):
        seconds = 60 * (60 * cell.hour + cell.minute) + cell.second
        cell = timedelta(seconds=seconds, microseconds=cell.microsecond)
    if isinstance(cell, timedelta):
        cell /= timedelta(days=1)
    if isinstance(cell, float):
        return level_name(cell).replace(".", decimal)
    if isinstance(cell, bool):
        return str(cell).upper()
    return re.sub(r"\r\n?|\n", BREAK, str(cell))
