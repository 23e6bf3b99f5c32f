"""Tables, and their places in the page of figures."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import NamedTuple, Optional

import chart


class Table(NamedTuple):
    header: list
    rows: list
    #: Title to bars, for a chart.
    panels: Optional[dict] = None
    highlight: Optional[str] = None
    #: What the figures depend on besides torch, bitsandbytes and the processor.
    setting: Optional[str] = None

    def markdown(self):
        cells = [[f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row] for row in self.rows]
        widths = [max(3, *map(len, column)) for column in zip(self.header, *cells)]
        lines = [self.header, ["-" * width for width in widths], *cells]
        return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def write(page, section, release, table):
    """Replace this release's table of the section, or add it at the end of the section's place."""
    setting = f", {table.setting}" if table.setting else ""
    start, end = f"<!-- {section}, torch {release}{setting} -->", f"<!-- end of {section} -->"
    text = page.read_text(encoding="utf-8")
    if end not in text:
        raise SystemExit(f"{page} has no line {end} to mark where the table goes")
    parts = [start, _conditions(setting), table.markdown()]
    if table.panels:
        picture = page.with_name(f"{page.stem}-{release}.svg")
        picture.write_text(chart.draw(table.panels, table.highlight, f"torch {release}"), encoding="utf-8")
        parts.append(f"![The table above as bars]({picture.name})")
    block = "\n\n".join(parts) + "\n\n"
    place = re.escape(start) + r".*?(?=<!-- )" if start in text else f"(?={re.escape(end)})"
    page.write_text(re.sub(place, lambda _: block, text, count=1, flags=re.DOTALL), encoding="utf-8")


def _conditions(setting):
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "bitsandbytes"))
    load = f", load average {os.getloadavg()[1]:.1f}" if hasattr(os, "getloadavg") else ""
    return f"{versions}{setting}; {_processor()}, {os.cpu_count()} cores{load}:"


def _processor():
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = re.search(r"^model name\s*: (.*)", text, re.MULTILINE)
    return (name[1] if name else platform.machine()) + (" with AVX-512" if "avx512f" in text else "")
