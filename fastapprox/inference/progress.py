"""The record of a fit's iterations, and its progress bar."""

import importlib.util
import sys
import time
from typing import Any

from fastapprox._errors import require

_PATIENCE = 2.0  # seconds before "auto" shows a bar


class Progress:
    """Call it once an iteration with the estimated distance to the answer, in posterior sds."""

    def __init__(self, show: bool | str, title: str) -> None:
        if not (isinstance(show, bool) or show == "auto"):
            raise ValueError(f'progress must be "auto", True or False, not {show!r}.')
        self.history: list[float] = []
        self._title = title
        self._bar: Any = self._open() if show is True else None
        self._due = time.monotonic() + _PATIENCE if show == "auto" else None

    def _open(self) -> Any:
        tqdm = require("tqdm.auto", "progress").tqdm
        # Without this, tqdm would leave a thread of its own running after the fit.
        quiet = type("Bar", (tqdm,), {"monitor_interval": 0})
        return quiet(desc=self._title, initial=len(self.history), leave=False)

    def __call__(self, distance: float) -> None:
        """Record one iteration."""
        if self._due is not None and time.monotonic() > self._due:
            self._due = None
            watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
            if watched and importlib.util.find_spec("tqdm"):
                self._bar = self._open()
        self.history.append(float(distance))
        if self._bar is not None:
            self._bar.set_postfix_str(f"{distance:.1g} sd to go", refresh=False)
            self._bar.update()

    def close(self) -> None:
        """Remove the bar."""
        if self._bar is not None:
            self._bar.close()
