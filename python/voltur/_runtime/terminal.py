"""Tables and a progress bar."""

import sys
from collections.abc import Iterator, Sequence


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Markdown that also lines up as plain text."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def progress(names: Sequence[str]) -> Iterator[str]:
    """Yields the names, showing on stderr how far the work has come."""
    redraw = sys.stderr.isatty()
    for done, name in enumerate(names):
        bar = ("#" * (20 * done // len(names))).ljust(20, ".")
        line = f"[{bar}] {done + 1}/{len(names)} {name}"
        print(f"\r\033[K{line}" if redraw else line + "\n", end="", file=sys.stderr, flush=True)
        yield name
    if redraw:
        print("\r\033[K", end="", file=sys.stderr, flush=True)
