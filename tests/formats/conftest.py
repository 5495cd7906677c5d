import pytest

from tests.formats.stored import FIXTURES, Stored


@pytest.fixture(params=FIXTURES, ids=lambda path: path.name)
def stored(request, tmp_path):
    return Stored(request.param, tmp_path / "stored")


@pytest.fixture(params=["sqlite", "postgres"])
def on_either(request, stored):
    """`stored`, on each database."""
    if request.param == "postgres":
        stored.move_to_postgres(request.getfixturevalue("postgres").create_database())
    return stored
