"""The places where a line of progress can be redrawn: a terminal, and a notebook's cell."""

import html
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_BAR_WIDTH = 12
# Fits on several threads cannot all redraw a terminal's last line.
_TERMINAL = threading.Lock()


@dataclass(frozen=True, repr=False)
class Reading:
    """One state of the display."""

    #: The share of the job, if it is known.
    done: float | None
    text: str
    #: Whether it stays, without a bar, once the fit is over.
    is_last: bool = False

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        value = "" if self.done is None else f' value="{self.done:.3f}"'
        bar = "" if self.is_last else f'<progress max="1"{value}></progress> '
        return f"<div>{bar}{html.escape(self.text)}</div>"


Screen = Callable[[Reading], None]


@contextmanager
def live_screen() -> Iterator[Screen | None]:
    """A function that shows a reading in place of the last; None if there is only a log."""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        yield _Cell(ipython.display.DisplayHandle())
    elif sys.stderr and sys.stderr.isatty() and _TERMINAL.acquire(blocking=False):
        try:
            with _terminal() as screen:
                yield screen
        finally:
            _TERMINAL.release()
    else:
        yield None


class _Cell:
    """An output that is updated by its id, which needs no widgets."""

    def __init__(self, handle: Any) -> None:
        self._handle, self._draw = handle, handle.display

    def __call__(self, reading: Reading) -> None:
        self._draw(reading)
        self._draw = self._handle.update


@contextmanager
def _terminal() -> Iterator[Screen | None]:
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    console = Console(stderr=True)
    # Standard output may be going to a file, and so must not be drawn above the bar.
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)

    def draw(reading: Reading) -> None:
        if reading.is_last:
            live.stop()
            console.print(Text(reading.text))
            return
        line = Table.grid(padding=(0, 1), expand=True)
        line.add_column(width=_BAR_WIDTH)
        line.add_column(no_wrap=True, overflow="crop", ratio=1)
        bar = ProgressBar(None if reading.done is None else 1.0, reading.done or 0.0, _BAR_WIDTH)
        line.add_row(bar, Text(reading.text))
        live.start()
        live.update(line, refresh=True)

    try:
        yield None if console.is_dumb_terminal else draw
    finally:
        live.stop()
