"""A progress bar that appears only if the work takes more than a moment."""

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

_QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.1


@contextlib.contextmanager
def progress_bar(
    label: str | None, total: int, in_bytes: bool = True
) -> Iterator[Callable[[float], None]]:
    """Gives a function to which any thread reports work, out of `total`. No label, no bar."""
    if label is None or not (_in_a_notebook() or (sys.stderr and sys.stderr.isatty())):
        yield lambda nbytes: None
        return
    counts: list[float] = []
    finished = threading.Event()
    thread = threading.Thread(
        target=_draw,
        args=(label, total, in_bytes, counts, finished),
        name="jaxops-progress",
        daemon=True,
    )
    thread.start()
    try:
        yield counts.append
    finally:
        finished.set()
        thread.join()


def _draw(
    label: str, total: int, in_bytes: bool, counts: list[float], finished: threading.Event
) -> None:
    if finished.wait(_QUIET_SECONDS):
        return
    from rich import console, progress  # Only now, as importing it would slow a quick load.

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True) if in_bytes else progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task(label, total=total, completed=int(min(sum(counts), total)))
    with _in_a_cell(bar) if _in_a_notebook() else bar as output:
        while not finished.wait(_REDRAW_SECONDS):
            bar.update(task, completed=min(sum(counts), total))
            output.refresh()


def _in_a_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel.")


@contextlib.contextmanager
def _in_a_cell(bar: object) -> Iterator[Any]:
    """An output that can be redrawn. rich's own would need ipywidgets."""
    output = sys.modules["IPython.display"].display(bar, display_id=True)
    try:
        yield types.SimpleNamespace(refresh=lambda: output.update(bar))
    finally:
        output.update({}, raw=True)
