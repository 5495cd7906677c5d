"""The stored vectors of docs/specification/vectors.md. They pin the wire format."""

import json
from pathlib import Path

import pytest

from ska.errors import AuthenticationFailed, InputError, KeyUnavailable, Malformed, Refused
from ska.protocol import (
    calls,
    envelope,
    exchange,
    identity,
    keyid,
    labels,
    links,
    messages,
    operations,
    prekeys,
    rejoin,
    shares,
    sync,
    trust,
)
from ska.protocol.chain import Chain
from ska.protocol.crypto import symmetric
from ska.protocol.crypto.secret import Secret
from ska.protocol.encoding import join, split
from ska.protocol.identity import Identity
from ska.protocol.invite import Invite, terms_from_token
from ska.protocol.observer import NOBODY
from ska.protocol.scheme import Terms
from ska.protocol.structures import pack, unpack
from ska.protocol.tree import Link
from tests.core.support import Material
from tests.vectors import plain
from tests.vectors.refreshing import DATAGRAMS, Ends, Skipped

FOLDER = Path(__file__).parents[1] / "vectors"
V1, V2 = (json.loads((FOLDER / name).read_text()) for name in ("v1.json", "v2.json"))
FAILURES = {
    AuthenticationFailed: "authentication",
    Malformed: "malformed",
    InputError: "input",
    KeyUnavailable: "no key",
}
RESULTS = {
    "lookup": operations.Found,
    "offer": bytes,
    "fetch": operations.Fetched,
    "papers": operations.Issued,
    "sync": sync.Synced,
    "cards": operations.Cards,
}
raw = bytes.fromhex


def secret(text):
    return Secret(raw(text))


def link_key(link):
    return link.nodes.reveal()[4:]


def exchanged(v, terms, fingerprint, shared, encoded, get_grant):
    """Run the server's step E2, and then the device's E4."""
    scheme, proposal = terms.scheme, exchange.Proposal.decode(encoded, terms)
    opened = [
        shares.opener(name, secret(v["wrap_private_keys"][name]))(data)
        for name, data in proposal.vault_inputs(scheme)
    ]
    combined = exchange.combine_shares(scheme, proposal, opened, fingerprint, shared)
    derived, seen = exchange.stretch(combined, terms.cost, NOBODY), Material()
    proposed = exchange.Proposed(combined, tuple(map(secret, v["ephemeral_private_keys"])))
    agreed = exchange.consume_grant(scheme, proposed, derived, get_grant(), 0, seen)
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
        "chain_key": agreed.chain.key,
        "mac_key": agreed.chain.mac_key,
        "link_key": link_key(agreed.link),
        "door_key": envelope.door_key(agreed.chain.mac_key),
        "recovery_secret": agreed.chain.recovery_secret,
        "papers": agreed.papers,
    }


def enrolment(v):
    terms, shared = Terms.decode(raw(v["terms"])), secret(v["invite_secret"])
    mac_key, request = messages.invite_mac_key(shared), raw(v["request"])
    public, proposal = split(messages.verify(mac_key, request))[:2]
    return exchanged(
        *(v, terms, identity.fingerprint(public), shared, proposal),
        lambda: messages.consume_answer(mac_key, request, raw(v["reply"])),
    )


def invite(v):
    fields = Invite.decode(v["file"].encode())._asdict()
    publics = [key.public for key in fields.pop("wrap_keys")]
    if fields["prefix"]:
        own = terms_from_token(fields["terms"], v["device_name"], raw(v["device_fingerprint"]))
        fields["device_terms"] = own.encode()
    return fields | {"terms": fields["terms"].encode(), "wrap_public_keys": publics}


def charters(v):
    first = trust.first_charter(raw(v["deployment"]), raw(v["first"]))
    latest = trust.follow(first, map(raw, v["later"]))
    return {"charter": latest, "public_key": trust.Key(secret(v["seed"])).public}


def card(v):
    deployment, origin, number, keys = v["charter"].values()
    charter = trust.Charter(raw(deployment), raw(origin), number, tuple(map(raw, keys)))
    shown = trust.Card(tuple(map(raw, v["warrants"])), raw(v["attestation"]))
    return {"replaces": trust.verify_card(charter, shown, v["device_name"], raw(v["fingerprint"]))}


def opened_call(chain, request):
    header, body = messages.unverified_header(request), messages.verify(chain.mac_key, request)
    chain = calls.catch_up(chain, header.counter)
    return chain, calls.read_call(header, calls.open_request(chain, header, body))


def call(v):
    chain = Chain(v["server_counter"], secret(v["server_chain_key"]), secret(v["mac_key"]))
    chain, asked = opened_call(chain, raw(v["request"]))
    reply = calls.consume_reply(chain, raw(v["request"]), raw(v["reply"]))
    link = links.server_link(chain.key, links.Span.decode(reply.result))
    keys = {"link_key": link_key(link), "next_chain_key": chain.step().key}
    said = {"operation": operations.name(asked), "arguments": pack(asked)}
    said |= {"status": reply.status, "link_lifetime": reply.link_lifetime, "result": reply.result}
    return said | keys | {"rekey_authority": chain.rekey_secret}


def link(v):
    held = v.get("prekeys") or {"0": v["kem_private_keys"]}
    installed, _ = links.consume_offer(
        *(Terms.decode(raw(v["terms"])), raw(v["fingerprint"])),
        {int(number): tuple(map(secret, keys)) for number, keys in held.items()},
        *(v["issuer"], Identity.decode(raw(v["pinned_identity"]))),
        *(v["link_id"], raw(v["signed_offer"]), secret(v["part"])),
    )
    # The server's check, of step L2.
    links.unverified_offer(raw(v["signed_offer"])).span.check(v["now"], v["link_lifetime"])
    return {"link_key": link_key(installed)}


def keys(v):
    planted = Link.plant(0, 0, 0, secret(v["link_key"]))
    _, found = planted.collect("", [keyid.parse(text) for text in v["key_ids"]])
    return {"keys": [key.reveal() for key in found]}


def enveloped(v):
    request = raw(v["request"])
    holder = envelope.Pass.open(secret(v["pass_key"]), envelope.unverified_pass(request))
    letter = envelope.open_request(holder.door_key, request)
    key = envelope.door_key(secret(v["mac_key"]))
    receipt = envelope.open_answer(key, request, raw(v["answer"]))
    return {"pass": holder, "letter": letter, "receipt": receipt}


def stamp(v):
    read = envelope.Stamp.read(secret(v["stamp_key"]), raw(v["stamp"]))
    return read and read._asdict()


def prekey(v):
    owner = Identity.decode(raw(v["identity"]))
    found = prekeys.verify(raw(v["deployment"]), owner, raw(v["signed_prekey"]))
    prekeys.check_number(found.number, v["latest_number"], v["now"])
    return found._asdict()


def rekey(v):
    terms, owner = Terms.decode(raw(v["terms"])), Identity.decode(raw(v["identity"]))
    request = raw(v["request"])
    counter = messages.unverified_header(request).counter
    chain, asked = opened_call(
        Chain(counter, secret(v["chain_key"]), secret(v["mac_key"])), request
    )
    number = prekeys.verify(terms.deployment, owner, asked.prekey).number
    return {"prekey_number": number, "renews_links": asked.renews_links} | exchanged(
        *(v, terms, owner.fingerprint, chain.rekey_secret, asked.proposal),
        lambda: calls.consume_reply(chain, request, raw(v["reply"])).result,
    )


def rejoining(v):
    first, request = raw(v["first_request"]), raw(v["request"])
    sealed = unpack(rejoin.Request, messages.unverified_body(first)).ticket
    ticket = rejoin.Ticket.open(secret(v["ticket_key"]), sealed)
    key, terms = rejoin.mac_key(ticket.recovery), Terms.decode(ticket.terms)
    messages.verify(key, first)
    opening = unpack(rejoin.Opening, messages.consume_answer(key, first, raw(v["first_reply"])))
    body = unpack(rejoin.Request, messages.verify(key, request))
    owner = Identity.decode(body.identity)
    application = unpack(rejoin.Application, owner.verify(labels.APPLICATION, body.application))
    return {
        "ticket": ticket,
        "opening": opening,
        "prekey_number": prekeys.verify(terms.deployment, owner, application.prekey).number,
        "keeps_links": application.keeps_links,
        "code": rejoin.code(messages.request_digest(request)),
    } | exchanged(
        *(v, terms, ticket.fingerprint, ticket.recovery, application.proposal),
        lambda: messages.consume_answer(key, request, raw(v["reply"])),
    )


def operation(v):
    name = operations.name(asked := operations.decode(raw(v["call"])))
    result = unpack(RESULTS[name], raw(v["result"]))
    return {"operation": name, "arguments": asked, "result": result}


def refresh(v):
    ends = Ends(v)
    return {"sent": ends.run({name: raw(v[name]) for name in DATAGRAMS}), "psk": ends.psks}


RUNS = {
    "enrolments": enrolment,
    "invite": invite,
    "calls": call,
    "link": link,
    "keys": keys,
    "envelope": enveloped,
    "stamp": stamp,
    "charters": charters,
    "cards": card,
    "prekey": prekey,
    "rekey": rekey,
    "rejoin": rejoining,
    "operations": operation,
    "refresh": refresh,
}
SECTIONS = [
    (f"v{file['version']} {name}", RUNS[name], section)
    for file in (V1, V2)
    for name, sections in file.items()
    if name not in ("version", "functions")
    for section in (sections if isinstance(sections, list) else [sections])
]


def test_the_functions_give_the_stored_outputs():
    v = V1["functions"]
    key, label, inputs = secret(v["key"]), raw(v["label"]), list(map(raw, v["inputs"]))
    assert join(*inputs) == raw(v["list"])
    assert symmetric.digest(label, *inputs) == raw(v["digest"])
    assert symmetric.derive(key, label, *inputs) == secret(v["derive"])
    assert symmetric.mac(key, *inputs) == raw(v["mac"])
    combined = secret(v["combine_with_inputs_0_as_context_and_key"])
    assert symmetric.combine(label, inputs[0], key) == combined
    sealed = raw(v["seal_of_inputs_0_with_inputs_2_as_ad"])
    assert symmetric.unseal(key, label, sealed, inputs[2]) == inputs[0]


@pytest.mark.parametrize(
    ("run", "section"), [pytest.param(run, section, id=name) for name, run, section in SECTIONS]
)
def test_a_vector_gives_its_expected_values(run, section):
    found = plain(run(section))
    assert {name: found[name] for name in section["expected"]} == section["expected"]


def failure(run, case):
    try:
        return "ignored" if run(case) is None else None
    except Refused as refusal:
        return refusal.reason
    except Skipped as step:
        return f"no {step}"
    except tuple(FAILURES) as error:
        return next(name for kind, name in FAILURES.items() if isinstance(error, kind))


@pytest.mark.parametrize(
    ("run", "case"),
    [
        pytest.param(run, section | case, id=f"{name}: {case['name']}")
        for name, run, section in SECTIONS
        for case in section["negative"]
    ],
)
def test_a_negative_vector_fails_as_it_says(run, case):
    assert failure(run, case) == case["error"]
