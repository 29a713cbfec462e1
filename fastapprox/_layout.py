"""The layout of printed results, as text and as HTML."""

import html
import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

GAP = "..."
_LINE = 88
_LONGEST_LABEL = 60


@dataclass(frozen=True)
class Layout:
    """A table between sentences, with every cell already a string.

    Attributes
    ----------
    header : sequence of str
    rows : sequence of sequence of str
        The first cell is a label, and the rest are set flush right. A row of one cell is a remark
        that spans the table.
    above, below : sequence of str
        Paragraphs before and after it.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    above: Sequence[str] = ()
    below: Sequence[str] = ()

    def text(self) -> str:
        """Plain text, with each column's decimal points in line."""
        labels, *columns = zip(self.header, *(r for r in self.rows if len(r) > 1), strict=True)
        cells = [_flush([_label(label) for label in labels], "<")]
        cells += [_flush([title, *_at_points(values)], ">") for title, *values in columns]
        lines = iter("  ".join(row).rstrip() for row in zip(*cells, strict=True))
        table = [next(lines), *(next(lines) if len(r) > 1 else _plain(r[0]) for r in self.rows)]
        parts = paragraphs(self.above), "\n".join(table), paragraphs(self.below)
        return "\n\n".join(filter(None, parts))

    def html(self) -> str:
        """HTML in which every string is escaped."""
        head = "".join(_tag("th", title) for title in self.header)
        body = "\n".join(f"<tr>{self._cells(row)}</tr>" for row in self.rows)
        table = f"<table>\n<thead><tr>{head}</tr></thead>\n<tbody>\n{body}\n</tbody>\n</table>"
        above, below = ([_tag("p", line) for line in part] for part in (self.above, self.below))
        # These classes keep a notebook from typesetting names such as "$10-$20" as mathematics.
        opening = '<div class="tex2jax_ignore mathjax_ignore">'
        return "\n".join([opening, *above, table, *below, "</div>"])

    def _cells(self, row: Sequence[str]) -> str:
        left = ' style="text-align: left"'
        if len(row) == 1:
            return _tag("td", row[0], f'{left} colspan="{len(self.header)}"')
        return _tag("th", row[0], left) + "".join(_tag("td", cell) for cell in row[1:])


def figure(value: float, spread: float, decimals: int = 3) -> str:
    """``value`` to at least ``decimals`` places, and enough to show two digits of ``spread``."""
    if not math.isfinite(value):
        return str(value)
    if 0 < spread < math.inf:
        last = math.floor(math.log10(spread)) - 1
        if last < -7 or abs(value) >= 1e9:
            first = math.floor(math.log10(abs(value))) if value else last
            return f"{value:.{min(max(first - last, 1), 15)}e}"
        decimals = max(decimals, -last) if spread < 100 else 0
    return f"{value:.{decimals}f}" if abs(value) < 1e9 else f"{value:.2e}"


def estimate_cells(name: str, values: Iterable[float]) -> list[str]:
    """A row that begins with a mean, an sd and an interval, to the digits that those warrant."""
    _, sd, low, high, *_ = values = list(values)
    spread = min(sd, (high - low) / 2)
    if 0 < 100 * low < high:  # a positive quantity that spans powers of ten, such as a vague shape
        return [name, *(figure(value, min(spread, abs(value))) for value in values)]
    return [name, *(figure(value, spread) for value in values)]


def _plain(text: str) -> str:
    """Line breaks and terminal codes in a name, spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _label(text: str) -> str:
    """A long label loses its middle, since levels differ at the end."""
    text = _plain(text)
    half = (_LONGEST_LABEL - len(GAP)) // 2
    return text if len(text) <= _LONGEST_LABEL else text[:half] + GAP + text[-half:]


def _at_points(cells: Sequence[str]) -> list[str]:
    tails = [len(cell) - cell.index(".") if "." in cell else 0 for cell in cells]
    longest = max(tails, default=0)
    return [cell + " " * (longest - tail) for cell, tail in zip(cells, tails, strict=True)]


def _flush(cells: Sequence[str], side: str) -> list[str]:
    width = max(map(len, cells))
    return [f"{cell:{side}{width}}" for cell in cells]


def paragraphs(texts: Sequence[str]) -> str:
    """Each text wrapped, starting on a line of its own."""
    return "\n".join(textwrap.fill(_plain(p), _LINE, break_on_hyphens=False) for p in texts)


def _tag(name: str, text: str, attributes: str = "") -> str:
    return f"<{name}{attributes}>{html.escape(text)}</{name}>"
