"""Tables of results. ``python -m bench.report [RUN.json ...]`` publishes saved runs in docs/.

Published rows are kept in bench/results.json. A run replaces only the cases that it measured.
Where a table has rows from different processors, it says which.
A table goes between ``<!-- bench:NAME -->`` and ``<!-- /bench:NAME -->``, on any page.
"""

import json
import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parent.parent
SIMD = {"avx512f": "AVX-512", "avx2": "AVX2", "asimd": "NEON"}
PACKAGES = (
    "numba numpy scipy scikit-learn glum statsmodels jax numpyro nutpie glmm gpboost dask dask-glm"
)


def number(value):
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.{1 if value >= 3 else 2}f}"


def error(value):
    return "" if value is None else "<0.0001" if value < 1e-4 else f"{value:.2g}"


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{number(seconds * scale)} {unit}"


def verdict(value, *, at_least=None, at_most=None, unit=""):
    if at_least is None and at_most is None:
        return ""
    bound = f"≥ {at_least:g}{unit}" if at_most is None else f"≤ {at_most:g}{unit}"
    if value is None:
        return bound
    met = value >= at_least if at_most is None else value <= at_most
    return f"{bound}, {'met' if met else '**missed**'}"


def by_table(rows):
    tables = {}
    for row in rows:
        tables.setdefault(row["table"], []).append(row)
    return tables


def table(rows, hidden=()):
    """Markdown, aligned so that it reads in a terminal too. Empty columns are left out."""
    headings = dict.fromkeys(
        heading for row in rows for heading in row["cells"] if heading not in hidden
    )
    columns = [[name, *(row["cells"].get(name, "") for row in rows)] for name in headings]
    padded = []
    for heading, *cells in columns:
        if any(cells):
            width = max(map(len, [heading, *cells]))
            padded.append([text.ljust(width) for text in (heading, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def published_table(rows):
    """Without the targets, which are for the terminal: the manual gives results."""
    mixed = len({row["cells"]["Processor"] for row in rows}) > 1
    return table(rows, hidden=["Target"] if mixed else ["Target", "Processor"])


def describe_machine():
    import psutil
    from threadpoolctl import threadpool_info

    libraries = [entry for entry in threadpool_info() if entry["user_api"] == "blas"]
    blas = {f"{entry['internal_api']} for {entry.get('architecture')}" for entry in libraries}
    return {
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "software": f"{platform.system()}, Python {platform.python_version()}, "
        + ", ".join([*(f"{name} {version(name)}" for name in PACKAGES.split()), *sorted(blas)]),
        "target": os.environ.get("NUMBA_CPU_NAME"),
    }


def cases_of(run):
    """The cases of a saved pytest-benchmark run that are fit to publish."""
    cpu, ours = run["machine_info"]["cpu"], run["machine_info"]["fastapprox"]
    own = next((name for flag, name in SIMD.items() if flag in cpu.get("flags", ())), cpu["arch"])
    simd = "AVX2" if ours["target"] == "haswell" else own
    hardware = [cpu.get("brand_raw", cpu["arch"]), simd if simd == own else f"held to {simd}"]
    machine = f"{', '.join(hardware)}, {cpu['count']} logical cores, {ours['memory']}. "
    return {
        case["fullname"]: {
            "machine": f"{machine}{ours['software']}.",
            "simd": simd,
            "rows": case["extra_info"]["rows"],
        }
        for case in run["benchmarks"]
        if case["extra_info"].get("publish") and case["extra_info"]["rows"]
    }


def processor_of(case):
    """Its maker and instruction set."""
    return f"{re.match(r'[A-Za-z0-9]*', case['machine'])[0]} {case['simd']}"


def draw(rows, path):
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.2 + 0.32 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    ratios = [row["ratio"] for row in rows]
    colours = ["#2b6cb0" if ratio >= 1 else "#c53030" for ratio in ratios]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, height=0.6, color=colours)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="Times faster than the fastest peer, at equal accuracy")
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.set_yticks(places, [row["cells"]["Work"] for row in rows])
    axes.secondary_yaxis("right").set_yticks(places, [f"{number(ratio)}×" for ratio in ratios])
    with matplotlib.rc_context({"svg.hashsalt": "fastapprox", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def publish(runs, root=ROOT):
    new = {name: case for run in runs for name, case in cases_of(run).items()}
    if not new:
        sys.exit("Nothing to publish: runs with --quick, --ours-only or --data do not count.")
    store = root / "bench" / "results.json"
    cases = (json.loads(store.read_text("utf-8")) if store.exists() else {}) | new
    store.write_text(json.dumps(cases, indent=1, ensure_ascii=False) + "\n", "utf-8")

    tables = by_table(
        {**row, "cells": row["cells"] | {"Processor": processor_of(case)}}
        for case in cases.values()
        for row in case["rows"]
    )
    blocks = {name: published_table(rows) for name, rows in tables.items()}
    blocks["hardware"] = "\n\n".join(dict.fromkeys(case["machine"] for case in cases.values()))
    if "speed" in tables:
        draw(tables["speed"], root / "docs" / "speed.svg")
        blocks["chart"] = "![Times faster than the fastest peer, for each case](speed.svg)"

    def fill(match):
        name = match[1]
        if name not in blocks:
            return match[0]
        return f"<!-- bench:{name} -->\n\n{blocks[name]}\n\n<!-- /bench:{name} -->"

    for page in sorted((root / "docs").glob("*.md")):
        old = page.read_text("utf-8")
        text = re.sub(r"<!-- bench:(\S+) -->.*?<!-- /bench:\1 -->", fill, old, flags=re.DOTALL)
        if text != old:
            page.write_text(text, "utf-8")
            print(f"Wrote {page.relative_to(root)}")


if __name__ == "__main__":
    saved = sorted(ROOT.glob(".benchmarks/*/*.json"), key=os.path.getmtime)
    publish([json.loads(Path(path).read_text("utf-8")) for path in sys.argv[1:] or saved[-1:]])
