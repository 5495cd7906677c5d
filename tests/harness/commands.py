"""Running `ska` as a user would."""

import json
import os
import subprocess
import sys

SKA = (sys.executable, "-m", "ska")


def ska(*words, env=None, prefix=(), **options):
    clean = {key: value for key, value in os.environ.items() if key not in ("SKA_DIR", "SKA_HOME")}
    options = {"capture_output": True, "text": True, "timeout": 120} | options
    return subprocess.run([*prefix, *SKA, *map(str, words)], env=clean | (env or {}), **options)


def ska_json(*words, **options):
    done = ska(*words, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refused(*words, **options):
    """Run a command that must fail with one line and no output, and return that line."""
    done = ska(*words, **options)
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    [line] = [line for line in done.stderr.splitlines() if not line.startswith("{")]
    assert line.startswith("ska: ")
    assert ";" in line or ", so " in line, "an error names its remedy"
    return line
