"""The suite's options, and the `trial` fixture through which a case times and reports."""

import sys
from pathlib import Path

import pytest

from bench import harness, report

ROWS = pytest.StashKey[list]()


def pytest_addoption(parser):
    group = parser.getgroup("fastapprox")
    group.addoption("--quick", action="store_true", help="fewer and smaller problems")
    group.addoption("--ours-only", action="store_true", help="run no peer")
    group.addoption(
        "--data", action="append", default=[], metavar="FILE.npz", help="compare on your own data"
    )


def pytest_configure(config):
    config.stash[ROWS] = []
    config.addinivalue_line("markers", "full: left out by --quick")
    config.addinivalue_line("markers", "linux: reads Linux's memory counters")


def pytest_generate_tests(metafunc):
    if "path" in metafunc.fixturenames:
        paths = [Path(name) for name in metafunc.config.getoption("data")]
        metafunc.parametrize("path", paths, ids=[path.stem for path in paths])


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("reads Linux's memory counters")
    if item.get_closest_marker("full") and item.config.getoption("quick"):
        pytest.skip("left out by --quick")


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["fastapprox"] = report.describe_machine()


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    for name, rows in report.by_table(config.stash[ROWS]).items():
        terminalreporter.section(name)
        terminalreporter.write_line(report.table(rows))
    if config.getoption("quick"):
        terminalreporter.write_line("\nThese are the quick sizes. Targets are for the full ones.")


class Trial:
    """One case. pytest-benchmark keeps our time; all else goes in its `extra_info`."""

    def __init__(self, benchmark, config):
        self.quick = config.getoption("quick")
        self.peers = not config.getoption("ours_only")
        self.info = benchmark.extra_info
        self.info.update(rows=[], publish=self.peers and not self.quick)
        self._benchmark, self._printed = benchmark, config.stash[ROWS]

    def size(self, full, quick=None):
        """`full`, or under --quick a tenth of it unless told otherwise."""
        return (quick or full // 10) if self.quick else full

    def time(self, call, *, once=False):
        """Time our side as `harness.measure` would. With `once`, one round and no warm-up."""
        if once:
            rounds, before = 1, harness.settle
        else:
            first = harness.time_once(call).seconds  # this one may compile or load kernels
            rounds, before = harness.schedule(harness.time_once(call).seconds if first < 20 else 20)
        result = self._benchmark.pedantic(call, setup=before, rounds=rounds)
        return harness.Timing(self._benchmark.stats["median"], result)

    def row(self, table, cells, **figures):
        """Add a row, ``{heading: text}``, to a table. `figures` are saved beside it."""
        row = {"table": table, "cells": cells, **figures}
        self.info["rows"].append(row)
        self._printed.append(row)

    def versus(self, work, ours, peer, target=None, table="speed"):
        """Add a row that sets our `Timing` beside a peer's, which is None under --ours-only."""
        ratio = peer and peer.seconds / ours.seconds
        cells = {
            "Work": work,
            "fastapprox": report.duration(ours.seconds),
            "Fastest peer": peer.name if peer else "",
            "Peer's time": report.duration(peer.seconds) if peer else "",
            "Times faster": report.number(ratio),
            "Target": report.verdict(ratio, at_least=target),
            "Our error": report.error(ours.error),
            "Peer's error": report.error(peer and peer.error),
        }
        self.row(table, cells, ratio=ratio, target=target, seconds=ours.seconds, error=ours.error)
        if peer:
            self.info["peer"] = {"name": peer.name, "seconds": peer.seconds, "error": peer.error}
            self.info["solvers"] = peer.details

    def limit(self, what, value, detail="", *, unit="", table="limits", **bound):
        """Add a row for a figure that should be ``at_most=`` or ``at_least=`` a bound."""
        cells = {
            "Measure": what,
            "Result": report.number(value) + unit,
            "Target": report.verdict(value, unit=unit, **bound),
            "From": detail,
        }
        self.row(table, cells, value=value)

    def ratio(self, what, top, bottom, **options):
        """Add a `limit` on the ratio of two `Timing`s."""
        detail = f"{report.duration(top.seconds)} / {report.duration(bottom.seconds)}"
        self.limit(what, top.seconds / bottom.seconds, detail, **options)


@pytest.fixture
def trial(benchmark, request):
    return Trial(benchmark, request.config)
