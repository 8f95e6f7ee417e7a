"""Measurements, as tables, JSON and a chart."""

from __future__ import annotations

import html
import json
import statistics
import threading
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import attrs

from trtc.cli.output import columns

RATIO = "x"  # the unit of a speed-up, which is what the chart shows

_MEAN = "geometric mean"
_LINE, _LABELS, _BARS, _MARGIN = 20, 380, 360, 70  # pixels


@attrs.frozen
class Figure:
    table: str
    row: str
    column: str
    value: float
    unit: str

    def __str__(self) -> str:
        number = f"{self.value:.0f}" if self.value >= 100 else f"{self.value:.3g}"
        return f"{number}{self.unit}" if self.unit in (RATIO, "") else f"{number} {self.unit}"


@attrs.define
class Report:
    """`results.json` and `chart.svg` are written after every addition, so a run that is cut short leaves them."""

    folder: Path
    setting: Mapping[str, str]
    figures: list[Figure] = attrs.field(factory=list)
    notes: list[str] = attrs.field(factory=list)
    _writing: threading.Lock = attrs.field(factory=threading.Lock, init=False)

    def add(self, table: str, row: str, column: str, value: float, unit: str) -> None:
        self.figures.append(Figure(table, row, column, value, unit))
        self.save()

    def note(self, text: str) -> None:
        self.notes.append(" ".join(text.split()))
        self.save()

    def skip(self, what: str, reason: object) -> None:
        self.note(f"skipped {what}: {reason}")

    def save(self) -> None:
        with self._writing:
            figures = [attrs.asdict(each) for each in self._with_means()]
            content = {"setting": self.setting, "figures": figures, "notes": self.notes}
            (self.folder / "results.json").write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
            (self.folder / "chart.svg").write_text(self._chart(), encoding="utf-8")

    def __str__(self) -> str:
        tables: dict[str, dict[tuple[str, str], Figure]] = defaultdict(dict)
        for each in self._with_means():
            tables[each.table][each.row, each.column] = each
        lines = [f"{name}: {value}" for name, value in self.setting.items()]
        for title, cells in tables.items():
            rows, heads = (list(dict.fromkeys(labels)) for labels in zip(*cells))
            body = [[row, *(str(cells.get((row, head), "-")) for head in heads)] for row in rows]
            lines += ["", *columns([[title, *heads], *body])]
        return "\n".join([*lines, "", *self.notes])

    def _with_means(self) -> list[Figure]:
        ratios: dict[tuple[str, str], list[float]] = defaultdict(list)
        for each in self.figures:
            if each.unit == RATIO:
                ratios[each.table, each.column].append(each.value)
        return self.figures + [
            Figure(table, _MEAN, column, statistics.geometric_mean(values), RATIO)
            for (table, column), values in ratios.items()
            if len(values) > 1
        ]

    def _chart(self) -> str:
        """One bar a speed-up, with a line at 1."""
        groups: dict[str, list[Figure]] = defaultdict(list)
        for each in self._with_means():
            if each.unit == RATIO:
                groups[f"{each.table}: {each.column}"].append(each)
        scale = _BARS / max([1, *(each.value for group in groups.values() for each in group)])
        parts, y = [], 0
        for title, group in groups.items():
            y += 2 * _LINE
            parts.append(f'<text x="10" y="{y}" font-weight="bold">{html.escape(title)}</text>')
            top = y + 5
            for each in group:
                y += _LINE
                width, colour = each.value * scale, "#4a8f29" if each.value >= 1 else "#c0392b"
                parts += [
                    f'<text x="{_LABELS - 8}" y="{y}" text-anchor="end">{html.escape(each.row)}</text>',
                    f'<rect x="{_LABELS}" y="{y - 12}" width="{width:.1f}" height="15" fill="{colour}"/>',
                    f'<text x="{_LABELS + max(width, scale) + 6:.1f}" y="{y}">{each}</text>',
                ]
            parts.append(f'<path d="M{_LABELS + scale:.1f} {top}V{y + 6}" stroke="black"/>')
        size = f'width="{_LABELS + _BARS + _MARGIN}" height="{y + _LINE}"'
        head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
        return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
