"""The steps that bring a home's files up to date.

Each file names its own format and is migrated as it is read, so a home is whole whichever of its
files have been written again.
"""

from ska.common.documents import Format, Json


def _from_1(name: str, data: Json) -> Json:
    if name == "journal":
        return {each: _from_1(each, change) for each, change in data.items()}
    # `Files.migrate` fills in the check, as it is of another file.
    return data | {"credential_check": ""} if name == "device.json" else data


FORMAT = Format({1: _from_1})
