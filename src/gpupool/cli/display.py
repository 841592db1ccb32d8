"""What commands print: JSON, and tables whose cells are only ever text."""

import json
from collections.abc import Iterable, Mapping
from datetime import datetime

from gpupool.cli.terminal import inert


def print_json(value: object, indent: int | None = 2) -> None:
    """In ASCII, so that it holds no control character and suits any terminal."""
    import msgspec

    print(json.dumps(msgspec.to_builtins(value), indent=indent))


def print_table(rows: Iterable[Mapping[str, object]]) -> None:
    """A column with nothing in it is left out. No cell is cut or folded, so that an id can be copied."""
    from rich.cells import cell_len

    table = list(rows)
    columns = []
    for heading in table[0] if table else ():
        values = [row[heading] for row in table]
        if any(value is not None for value in values):
            cells = [heading.upper(), *map(cell, values)]
            width = max(map(cell_len, cells))
            numbers = all(value is None or type(value) is int for value in values)
            room = [(text, " " * (width - cell_len(text))) for text in cells]
            columns.append([gap + text if numbers else text + gap for text, gap in room])
    for line in zip(*columns, strict=True):
        print("  ".join(line).rstrip())


def print_fields(fields: Mapping[str, object]) -> None:
    """One line for each that is not None."""
    width = max(map(len, fields)) + 2
    for name, value in fields.items():
        if value is not None:
            print(f"{name + ':':<{width}}{cell(value)}")


def cell(value: object) -> str:
    match value:
        case None | "":
            return "-"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case datetime() if 1970 < value.year < 3000:  # Outside these years, Windows has no local time.
            return f"{value.astimezone():%Y-%m-%d %H:%M}"
        case list() | tuple():
            return ", ".join(map(cell, value)) or "-"
    return inert(" ".join(str(value).split()))
