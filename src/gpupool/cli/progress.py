"""Progress on stderr: a bar on a terminal, and a few plain lines anywhere else."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Column

from gpupool.cli.display import cell
from gpupool.cli.terminal import tell

_NO_DIGITS = str.maketrans("", "", "0123456789")  # A reason that only counts down is not a new one.


class Bar:
    def __init__(self, progress: Progress, lines: bool) -> None:
        self._progress = progress
        self._lines = lines and progress.disable
        self._task = progress.add_task("", total=None)
        self._told: tuple[int, str | None] = (0, None)

    def show(self, text: str, done: int = 0, total: int | None = None, reason: str | None = None) -> None:
        """Off a terminal, a line is written for each tenth of the work, and each new `reason` to wait."""
        line = cell(f"{text}. {reason}" if reason else text)
        self._progress.update(self._task, description=line, completed=done, total=total)
        state = done * 10 // total if total else 0, reason and reason.translate(_NO_DIGITS)
        if self._lines and state != self._told:
            self._told = state
            tell(line)


@contextmanager
def bar(*, lines: bool = True) -> Iterator[Bar]:
    """Without `lines`, it shows only on a terminal."""
    console = Console(stderr=True)
    columns = (
        SpinnerColumn("line"),
        BarColumn(bar_width=24),
        TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
    )
    progress = Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_interactive
    )
    with progress:
        yield Bar(progress, lines)


@contextmanager
def following(kind: str, id: str) -> Iterator[Bar]:
    """A bar for a job or a batch, which outlives the command."""
    try:
        with bar() as shown:
            yield shown
    except KeyboardInterrupt:
        tell(f"It goes on. See `gpupool {kind} show {id}`, or `gpupool {kind} cancel {id}`.")
        raise
