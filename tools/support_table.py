"""Write the rows of the table in docs/support.md from the reports of `python tasks.py matrix --table`."""

import collections
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

PAGE = Path(__file__).resolve().parent.parent / "docs" / "support.md"
FAULTS = ("break", "crash", "wrong")


def verdict(case):
    problem = next((child for child in case if child.tag in ("failure", "error")), None)
    if problem is None:
        return "skipped" if case.find("skipped") is not None else "pass"
    message = problem.get("message", "")
    if message.startswith("AssertionError: result"):
        return "wrong"
    # A bare assertion is the one on the number of graphs.
    return (
        "break"
        if re.match(r"torch._dynamo.exc.(Unsupported|UserError)|(AssertionError: )?assert \d", message)
        else "crash"
    )


def verdicts(report):
    return {
        (case.get("classname"), case.get("name")): verdict(case) for case in ElementTree.parse(report).iter("testcase")
    }


def row(reports, release):
    stock, everything = (verdicts(reports / f"{release}-{kind}.xml") for kind in ("stock", "patched"))
    stock = {program: result for program, result in stock.items() if program in everything}
    before = collections.Counter(stock.values())
    after = collections.Counter(everything[program] for program in stock)
    cells = [len(stock) - before["skipped"], *(before[name] for name in ("pass", *FAULTS))]
    cells += [f"**{after['pass']}**", sum(after[name] for name in FAULTS)]
    return f"| {release} | {' | '.join(map(str, cells))} |"


def main(reports, *releases):
    text = PAGE.read_text(encoding="utf-8")
    table = re.search(r"(?m)^\| torch \| programs .*\n\| ---.*\n((?:\|.*\n)*)", text)
    rows = {line.split()[1]: line for line in table[1].splitlines()}
    rows.update({release: row(Path(reports), release) for release in releases})
    lines = [rows[release] + "\n" for release in sorted(rows, key=lambda release: [int(n) for n in release.split(".")])]
    PAGE.write_text(text[: table.start(1)] + "".join(lines) + text[table.end(1) :], encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
