"""A folder of finished work: one file that lays the sweep out, and many that hold cells.

Files are written whole, under names of their own, and never changed. Tables take their entries
in any order and however often, so processes can share a folder without a lock.
"""

import shutil
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxbf._errors import ModelError
from jaxbf._estimate.table import Entry, Table, terms_of
from jaxbf._sweep.grid import Grid
from jaxbf.results._files import UnreadableFileError, read, to_bytes, write

_LAYOUT = "sweep/layout.nc"
_SECONDS_BETWEEN_FILES = 1.0


def _readable(paths: Sequence[Path]) -> Iterator[dict[str, Any]]:
    """The content of each file that is whole. The work in any other is simply done again."""
    for path in paths:
        try:
            content = read(path)
        except UnreadableFileError:
            continue
        if not isinstance(content, dict):
            raise ValueError(f"{path} is not part of a checkpoint. Give the sweep its own folder.")
        yield content


def _cell_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("cells-*.nc"))


def _lay_out(table: Table) -> dict[str, Any]:
    names = "name", "cell_of_row", "methods", "factors", "is_improper", "doubts", "priors"
    return {name: getattr(table, name) for name in names} | {
        "description": table.description,
        "mass": table.mass and _lay_out(table.mass),
        "cases": [_lay_out(case) for case in table.cases],
    }


def _blank(layout: dict[str, Any]) -> Table:
    table = Table(**layout)
    table.mass = layout["mass"] and _blank(layout["mass"])
    table.cases = [_blank(case) for case in layout.get("cases", ())]
    return table


def _replay(
    contents: Iterator[dict[str, Any]], head: dict[str, Any], tables: Sequence[Table]
) -> None:
    for content in contents:
        if content["head"]["id"] == head["id"]:
            for side, entry in content["entries"]:
                terms_of(tables)[side].enter(entry)


def read_progress(folder: Path) -> tuple[Grid, list[Table], dict[str, Any]]:
    """The grid, the tables as far as they are filled in, and the seed and settings."""
    if not (folder / _LAYOUT).exists():
        raise FileNotFoundError(f"{folder} holds no checkpoint, or its sweep has yet to start.")
    first = read(folder / _LAYOUT)
    tables = [_blank(layout) for layout in first["ledgers"]]
    _replay(iter([first]), first["head"], tables)
    _replay(_readable(_cell_files(folder)), first["head"], tables)
    return Grid(**first["grid"]), tables, first["head"]["provenance"]


class Checkpoint:
    """The folder of one sweep. Every file has the same *head*, which says what sweep that is."""

    def __init__(self, folder: Path) -> None:
        if folder.exists() and not folder.is_dir():
            raise NotADirectoryError(f"checkpoint={str(folder)!r} is a file. Give it a folder.")
        self._folder = folder
        self._pending: list[tuple[int, Entry]] = []
        self._last_written, self._has_warned = time.monotonic(), False
        self._look()

    def _look(self) -> None:
        layout = next(_readable(list(self._folder.glob(_LAYOUT))), None)
        self._has_layout = layout is not None
        first = layout or next(_readable(_cell_files(self._folder)), {})
        self.head: dict[str, Any] = first.get("head", {})

    def open(
        self,
        grid: Grid,
        tables: Sequence[Table],
        head_fn: Callable[[], dict[str, Any]],
        difference_fn: Callable[[dict[str, Any]], str | None],
    ) -> None:
        """Start the checkpoint, or make sure that it is this sweep's and fill the tables in."""
        if self.head and (difference := difference_fn(self.head)):
            raise ModelError(
                f"The checkpoint in {self._folder} is of another {difference}, and is left as it "
                "is. Make the call that started it, or name a new folder."
            )
        if not self._has_layout:
            head = self.head or head_fn() | {"id": uuid.uuid4().hex}
            given = [
                (at, own.excerpt(own.done.nonzero()[0])) for at, own in enumerate(terms_of(tables))
            ]
            layout = {"grid": grid._asdict(), "ledgers": list(map(_lay_out, tables))}
            content = to_bytes(layout | {"head": head, "entries": given})
            self._found(content)
            self._look()
            if self.head["id"] != head["id"]:
                # Another process was quicker.
                return self.open(grid, tables, head_fn, difference_fn)
        _replay(_readable(_cell_files(self._folder)), self.head, tables)

    def _found(self, layout: bytes) -> None:
        path = self._folder / _LAYOUT
        if path.parent.exists():
            if next(_readable(list(self._folder.glob(_LAYOUT))), None) is None:
                write(path, layout)
            return
        # Of several folders that are renamed to one name, only the first gets it.
        draft = self._folder / f".{uuid.uuid4().hex}.part"
        draft.mkdir(parents=True)
        try:
            write(draft / path.name, layout)
            draft.rename(path.parent)
        except OSError:
            if not path.exists():
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def record(self, side: int, entry: Entry) -> None:
        """Hold an entry for the next file."""
        self._pending.append((side, entry))

    def flush_if_due(self) -> None:
        """Write what is pending, unless the last file is very recent."""
        if time.monotonic() - self._last_written >= _SECONDS_BETWEEN_FILES:
            self.flush()

    def flush(self) -> None:
        """Write what is pending. If the disk refuses, it stays pending and the sweep goes on."""
        if not self._pending:
            return
        try:
            content = to_bytes({"head": self.head, "entries": self._pending})
            write(self._folder / f"cells-{uuid.uuid4().hex}.nc", content)
            self._pending = []
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"The checkpoint cannot be written ({error}). The sweep goes on, and what it "
                    "finishes is written as soon as there is room.",
                    stacklevel=2,
                )
        self._last_written = time.monotonic()
