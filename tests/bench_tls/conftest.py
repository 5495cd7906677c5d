import json

import pytest

from bench.cli import main
from bench.net import NetworkPath, Unavailable


@pytest.fixture
def bench(tmp_path, capsys):
    """Run `bench ... --json` and return its result file."""

    def run(command, replicates=1):
        output = "--json", "--force", "-o", str(tmp_path / "results.json")
        status = main([*command.split(), "--replicates", str(replicates), *output])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return json.loads(printed.out)

    return run


@pytest.fixture
def path():
    try:
        path = NetworkPath()
    except Unavailable as error:
        pytest.skip(str(error))
    with path:
        yield path
