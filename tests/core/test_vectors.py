"""The stored vectors of docs/specification/protocol.md. They pin the wire format."""

import json
from pathlib import Path

import pytest

from ska.errors import (
    AuthenticationFailed,
    InputError,
    KeyUnavailable,
    Malformed,
    Refused,
    SkaError,
)
from ska.protocol import calls, exchange, identity, keyid, links, messages, operations, shares
from ska.protocol.crypto import symmetric
from ska.protocol.crypto.secret import Secret
from ska.protocol.encoding import join, split
from ska.protocol.identity import Identity, PrivateIdentity
from ska.protocol.invite import Invite
from ska.protocol.observer import NOBODY
from ska.protocol.scheme import Terms
from ska.protocol.tree import Link
from tests.core.support import Material
from tests.vectors.make import as_hex

VECTORS = json.loads((Path(__file__).parents[1] / "vectors/v1.json").read_text())
FAILURES = {
    AuthenticationFailed: "authentication",
    Malformed: "malformed",
    InputError: "input",
    KeyUnavailable: "no key",
}
raw = bytes.fromhex


def secret(text):
    return Secret(raw(text))


def link_key(link):
    return link.nodes.reveal()[4:]


def enrolment(v):
    terms, authority = Terms.decode(raw(v["terms"])), secret(v["invite_secret"])
    scheme, mac_key, request = terms.scheme, messages.invite_mac_key(authority), raw(v["request"])
    public, encoded = split(messages.verify(mac_key, request), 2)
    fingerprint, proposal = identity.fingerprint(public), exchange.Proposal.decode(encoded, terms)
    opened = [
        shares.opener(name, secret(v["wrap_private_keys"][name]))(data)
        for name, data in proposal.vault_inputs(scheme)
    ]
    combined = exchange.combine_shares(scheme, proposal, opened, fingerprint, authority)
    derived, seen = exchange.stretch(combined, terms.cost, NOBODY), Material()
    proposed = exchange.Proposed(combined, tuple(map(secret, v["ephemeral_private_keys"])))
    grant = messages.consume_answer(mac_key, request, raw(v["reply"]))
    chain, link = exchange.consume_grant(scheme, proposed, derived, grant, 0, seen)
    return {
        "fingerprint": fingerprint,
        "shares": [
            shares.unwrap(name, proposal.wrapped[at], opened[at], terms.digest(), at)
            for at, name in enumerate(scheme.shares)
        ],
        "proposed": combined.digest,
        "combined": combined.secret,
        "derived": derived,
        "root": seen.seen["root key"][0],
        "chain_key": chain.key,
        "mac_key": chain.mac_key,
        "link_key": link_key(link),
    }


def invite(v):
    fields = Invite.decode(v["file"].encode())._asdict()
    publics = [key.public for key in fields.pop("wrap_keys")]
    return fields | {"terms": fields["terms"].encode(), "wrap_public_keys": publics}


def call(v):
    chain = calls.Chain(v["server_counter"], secret(v["server_chain_key"]), secret(v["mac_key"]))
    request = raw(v["request"])
    header, body = messages.unverified_header(request), messages.verify(chain.mac_key, request)
    chain = calls.catch_up(chain, header.counter)
    asked = calls.read_call(header, calls.open_request(chain, header, body))
    reply = calls.consume_reply(chain, request, raw(v["reply"]))
    link = links.server_link(chain.key, links.Span.decode(reply.result))
    keys = {"link_key": link_key(link), "next_chain_key": chain.step().key}
    said = {"operation": operations.name(asked), "arguments": asked.encode()}
    said |= {"status": reply.status, "link_lifetime": reply.link_lifetime, "result": reply.result}
    return said | keys | {"rekey_authority": chain.rekey_authority}


def link(v):
    own = PrivateIdentity(raw(v["fingerprint"]), tuple(map(secret, v["kem_private_keys"])), ())
    installed = links.consume_offer(
        *(Terms.decode(raw(v["terms"])), own),
        *(v["issuer"], Identity.decode(raw(v["pinned_identity"]))),
        *(v["link_id"], raw(v["signed_offer"]), secret(v["part"]), v["now"], v["link_lifetime"]),
    )
    return {"link_key": link_key(installed)}


def keys(v):
    planted = Link.plant(0, 0, 0, secret(v["link_key"]))
    _, found = planted.collect("", [keyid.parse(text) for text in v["key_ids"]])
    return {"keys": [key.reveal() for key in found]}


SECTIONS = [
    *((enrolment, each) for each in VECTORS["enrolments"]),
    (invite, VECTORS["invite"]),
    (call, VECTORS["calls"]),
    (link, VECTORS["link"]),
    (keys, VECTORS["keys"]),
]


def test_the_functions_give_the_stored_outputs():
    v = VECTORS["functions"]
    key, label, inputs = secret(v["key"]), raw(v["label"]), list(map(raw, v["inputs"]))
    assert join(*inputs) == raw(v["list"])
    assert symmetric.digest(label, *inputs) == raw(v["digest"])
    assert symmetric.derive(key, label, *inputs) == secret(v["derive"])
    assert symmetric.mac(key, *inputs) == raw(v["mac"])
    combined = secret(v["combine_with_inputs_0_as_context_and_key"])
    assert symmetric.combine(label, inputs[0], key) == combined
    sealed = raw(v["seal_of_inputs_0_with_inputs_2_as_ad"])
    assert symmetric.unseal(key, label, sealed, inputs[2]) == inputs[0]


@pytest.mark.parametrize(("run", "section"), SECTIONS)
def test_a_vector_gives_its_expected_values(run, section):
    assert json.loads(json.dumps(run(section), default=as_hex)) == section["expected"]


@pytest.mark.parametrize(
    ("run", "case"),
    [
        pytest.param(run, section | case, id=f"{run.__name__}: {case['name']}")
        for run, section in SECTIONS
        for case in section["negative"]
    ],
)
def test_a_negative_vector_fails_as_it_says(run, case):
    with pytest.raises(SkaError) as failure:
        run(case)
    error = failure.value
    names = [name for kind, name in FAILURES.items() if isinstance(error, kind)]
    assert ([error.reason] if isinstance(error, Refused) else names) == [case["error"]]
