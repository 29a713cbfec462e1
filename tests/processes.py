"""Scripts that run in an interpreter of their own, and print JSON."""

import json
import os
import subprocess
import sys
from pathlib import Path

import fastapprox as fa

ROOT = Path(fa.__file__).parents[1]
PATIENCE = 600  # seconds, so that a hang fails the test


def start(code, folder, path=ROOT, **variables):
    script = folder / "script.py"
    script.write_text(code)
    variables = {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": 2} | variables
    env = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, script], cwd=folder, env=env, text=True, **pipes)


def run(code, folder, **options):
    """The JSON that the script prints."""
    with start(code, folder, **options) as process:
        try:
            out, errors = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return json.loads(out)
