"""Getting past signatures: an input takes the place of a signed body, and is signed in its turn."""

from functools import partial, wraps
from unittest import mock

from ska.errors import Malformed
from ska.protocol.encoding import join, split
from ska.protocol.identity import Signer


def _fields(data):
    try:
        return split(data)
    except Malformed:
        return []


def _found(data, wanted):
    if data in wanted:
        yield data
    else:
        for field in _fields(data):
            yield from _found(field, wanted)


def _swapped(data, old, new):
    if data == old or old not in data:
        return new if data == old else data
    return join(*(_swapped(field, old, new) for field in split(data)))


def also_signed(target):
    """Give a target one more case for each signed structure in the first seed of each case."""

    @wraps(target)
    def with_more(lab):
        sign, made = Signer.sign, {}

        def remember(signer, label, body):
            made[signed := sign(signer, label, body)] = signer, label, body
            return signed

        with mock.patch.object(Signer, "sign", remember):
            cases = target(lab)

        def read(case, signed, body):
            signer, label, _ = made[signed]
            case.read(_swapped(case.seeds[0], signed, sign(signer, label, body)))

        return cases | {
            f"{name}, {made[signed][1].decode().partition(' ')[2]} {at}": case._replace(
                read=partial(read, case, signed), seeds=[made[signed][2]]
            )
            for name, case in cases.items()
            for at, signed in enumerate(_found(case.seeds[0], made))
        }

    return with_more
