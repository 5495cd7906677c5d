"""Every parser takes what people really save, and fails on the rest only with our own errors."""

import json
import os
import quopri
import textwrap
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ska import Device, SkaError
from ska.common.settings import convert
from ska.device.home.folder import Home
from ska.device.home.migrations import FORMAT
from ska.errors import ConfigError, InputError, Malformed, StorageError
from ska.protocol import (
    calls,
    encoding,
    exchange,
    identity,
    invite,
    keyid,
    labels,
    links,
    messages,
    operations,
    prekeys,
)
from ska.protocol.crypto.symmetric import seal
from ska.protocol.identity import Identity
from ska.protocol.invite import Invite
from ska.protocol.messages import Header, Kind
from ska.protocol.observer import NOBODY
from ska.protocol.scheme import Cost, Scheme, Terms
from ska.server import config
from tests.core.support import ask, document, state_of
from tests.harness import Deployment, agree

with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
EDITS = st.lists(
    st.tuples(st.integers(0, 300) | st.integers(0, 9000), st.integers(0, 4), st.binary(max_size=4)),
    min_size=1,
    max_size=3,
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=8), inner, max_size=2)
    ),
    max_leaves=6,
)
KEY_ID = "0ef12549-0000-8003-bc9d-47842522e72d"


def edited(data, edits):
    for at, length, replacement in edits:
        at %= len(data) + 1
        data = data[:at] + replacement + data[at + length :]
    return data


@pytest.fixture(scope="module")
def invite_file(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("parsers")) as site:
        return site.invite("alice").read_bytes()


@pytest.fixture(scope="module")
def structures(invite_file):
    given = Invite.decode(invite_file)
    terms = given.terms
    own, _, public = identity.generate(terms.scheme, os.urandom, NOBODY)
    span = links.Span(1, 2, 3)
    prekey = prekeys.verify(terms.deployment, public, b"")._replace(number=1)
    offer = links.unverified_offer(links.create_offer(terms, own, "bob", public, prekey, span)[1])
    _, proposal = exchange.propose(terms, given.wrap_keys, b"", given.secret, os.urandom, NOBODY)
    decoders = [Terms, Scheme, Cost, Identity, links.Span, links.Party, links.Offer]
    values = [terms, terms.scheme, terms.cost, public, span, offer.issuer, offer]
    pairs = [(kind.decode, value.encode()) for kind, value in zip(decoders, values, strict=True)]
    return [*pairs, (lambda data: exchange.Proposal.decode(data, terms), proposal)]


@given(st.lists(st.binary(max_size=20)), st.binary(max_size=20))
def test_fields_have_exactly_one_encoding(fields, junk):
    assert encoding.split(encoding.join(*fields)) == fields
    with suppress(Malformed):
        assert encoding.join(*encoding.split(junk)) == junk


@given(EDITS)
def test_a_structure_has_exactly_one_encoding(structures, edits):
    for decode, encoded in structures:
        assert decode(encoded).encode() == encoded
        changed = edited(encoded, edits)
        with suppress(SkaError):
            assert decode(changed).encode() == changed


@with_fixtures
@given(
    st.sampled_from([*operations.NAMES.values(), "", "other"]),
    st.binary(max_size=40)
    | st.lists(st.sampled_from([b"bob", b"", bytes(4), bytes(8), bytes(32)]), max_size=5).map(
        lambda parts: encoding.join(*parts)
    ),
)
def test_any_authentic_call_gets_a_sealed_reply(site, pair, operation, arguments):
    with site.directory.store.reading() as records:
        record = records.devices.named("alice")
        keys = records.devices.keys(record)
    chain = calls.Chain(record.counter, keys.secret, keys.mac_key)
    header = Header(Kind.REKEY if operation == "rekey" else Kind.CALL, record.id, chain.counter)
    plaintext = encoding.join(operation.encode(), arguments)
    sealed = seal(chain.key, labels.REQUEST, plaintext, header.encode(), os.urandom)
    request = messages.create(chain.mac_key, header, sealed)
    reply = calls.consume_reply(chain, request, ask(site, record.id, keys.mac_key, request).answer)
    assert reply.status in {"ok", "malformed", "unknown peer", "unknown link", "identity", "terms"}


@given(st.binary(max_size=80), st.booleans())
def test_a_header_is_read_exactly_or_not_at_all(data, plausible):
    message = b"SKA\x01\x02" + data if plausible else data
    with suppress(SkaError):
        assert message.startswith(messages.unverified_header(message).encode())


def rewrapped(text):
    return textwrap.fill(text, 50)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"Hi,\n\n{textwrap.indent(text, '> > ')}\n-- \nOps".encode(),
        lambda text: textwrap.indent(text, "\u00a0\u200b").encode(),
        lambda text: text.replace("-----", "\u2014\u2013").strip().encode(),
        lambda text: rewrapped(text).encode(),
        lambda text: quopri.encodestring(text.replace("\n", " ").encode()),
        lambda text: f"```\n{text}```\n{text}".encode(),
    ],
)
def test_an_invite_survives_editors_and_mail(invite_file, save):
    assert Invite.decode(save(invite_file.decode())) == Invite.decode(invite_file)


@given(EDITS)
def test_an_edited_invite_is_the_same_or_refused(invite_file, edits):
    with suppress(InputError):
        assert Invite.decode(edited(invite_file, edits)) == Invite.decode(invite_file)


def test_an_invite_names_what_is_wrong_with_it(invite_file, monkeypatch):
    whole = Invite.decode(invite_file)
    with monkeypatch.context() as patch:
        patch.setattr(invite, "FORMAT", 3)
        future = whole.encode()
    for file, cause in [
        (b"", "no BEGIN"),
        (invite_file[:900], "cut short"),
        (invite_file + whole._replace(expires=1).encode(), "more than one"),
        (future, "format 3"),
        (bytes(invite.MAX_BYTES + 1), "over 32 MiB"),
    ]:
        with pytest.raises(InputError, match=cause):
            Invite.decode(file)


@pytest.mark.parametrize(
    "typed",
    [
        KEY_ID.upper(),
        KEY_ID.replace("-", ""),
        KEY_ID.replace("-", "\u2011"),
        f" {KEY_ID}\r\n",
        f"\ufeff\u201c{KEY_ID}\u201d,",
        f"{{{KEY_ID}}}",
        f"urn:uuid:{KEY_ID}",
        f"{KEY_ID[:19]}\n  {KEY_ID[19:]}\u200b",
    ],
)
def test_a_key_id_survives_the_clipboard(typed):
    assert keyid.parse(typed) == keyid.parse(KEY_ID)


@given(st.text() | st.uuids(version=4).map(str))
def test_other_text_is_no_key_id_and_is_not_quoted(text):
    with pytest.raises(InputError, match=r"^that is not an SKA key id; copy .*x$"):
        keyid.parse(text)


TEMPLATE = config.render(["https://ska.example.org"], config.PROFILES["paper"], False, None, None)


def test_a_configuration_survives_a_windows_editor_and_the_clipboard(tmp_path):
    text = TEMPLATE.replace("\n", " \r\n").replace(" =", "\u00a0=").replace('["', "[\u201c")
    (tmp_path / "ska.toml").write_bytes(text.encode("utf-8-sig"))
    assert config.load(tmp_path) == convert(tomllib.loads(TEMPLATE), config.Config, tmp_path)


@given(st.sampled_from(config.Config.__struct_encode_fields__), JSON)
def test_any_value_of_a_setting_is_taken_or_named_as_a_mistake(key, value):
    with suppress(ConfigError, InputError):
        settings = convert(tomllib.loads(TEMPLATE) | {key: value}, config.Config, Path())
        assert settings.urls[0].startswith(("https://", "http://"))


@pytest.mark.parametrize(
    ("top", "bottom", "cause"),
    [
        ("link_lifetme = 5", "", "did you mean link_lifetime"),
        ("", "workers = 5", "move it above"),
        ('workers = "5"', "", "workers must be a whole number"),
        ("link_lifetime = 9999999", "", "from 2 to 1209600"),
        ("listen = :1", "", "line 1"),
        ('listen = "nowhere:x"', "", "HOST:PORT"),
        ('default_scheme = "classic"', "", "not quantum-safe"),
        (
            "",
            '[schemes.x]\nshares = ["X25519"]\nkems = ["X25519"]\nsignatures = ["Ed25519"]',
            "2 to",
        ),
        ("", "[schemes.x]", "shares of .schemes.x. is missing"),
        (
            "",
            '[schemes.hybrid]\nshares = ["X25519", "X25519"]\nkems = ["X25519"]\n'
            'signatures = ["Ed25519"]',
            "built in",
        ),
    ],
)
def test_a_mistake_in_the_configuration_is_named(tmp_path, top, bottom, cause):
    (tmp_path / "ska.toml").write_text(f"{top}\n{TEMPLATE}\n{bottom}")
    with pytest.raises(ConfigError, match=cause):
        config.load(tmp_path)


@with_fixtures
@given(st.sampled_from(["device.json", "bob.links", "bob.pin"]), st.integers(0, 20), JSON)
def test_nonsense_under_a_right_checksum_is_read_or_named(pair, name, member, value):
    agree(*pair)
    home = Home(pair[0].home)
    path = Path(home.state, name)
    original = path.read_bytes()
    data = json.loads(document(path))
    del data["check"]
    data[sorted(data)[member % len(data)]] = value
    path.write_bytes(FORMAT.encode(name, data))
    try:
        with suppress(StorageError):
            device = Device.open(home.path)
            assert device.status().calls == state_of(home.path).chain.counter
            assert [peer.name for peer in device.peers()] == ["bob"]
    finally:
        path.write_bytes(original)
