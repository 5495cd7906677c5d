import json

import pytest

from bench.cli import main
from bench.net import NetworkPath, Unavailable


@pytest.fixture
def bench(tmp_path, capsys):
    """Run `bench ... --json` and return its result file."""

    def run(command):
        status = main([*command.split(), "--json", "-o", str(tmp_path / "results.json")])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return json.loads(printed.out)

    return run


@pytest.fixture
def link():
    try:
        link = NetworkPath()
    except Unavailable as error:
        pytest.skip(str(error))
    with link:
        yield link
