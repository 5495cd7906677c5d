"""trust.md: charters and cards."""

from collections import namedtuple

from .notation import (
    Failure,
    derive,
    digest,
    each,
    join,
    many,
    need,
    public,
    sign,
    sized,
    split,
    text,
    u64,
    verify,
)

SIGNATURES = ["ML-DSA-65", "Ed25519"]
Charter = namedtuple("Charter", "deployment origin number keys")
Warrant = namedtuple("Warrant", "deployment power name subject replaces")


def signing_keys(seed):
    return [derive(seed, "ska/v2 signing key", algorithm) for algorithm in SIGNATURES]


def signer(seed):
    return join(*each(public, SIGNATURES, signing_keys(seed)))


def attest(voucher, *statement):
    return sign(SIGNATURES, signing_keys(voucher), "ska/v2 attestation", join(*statement))


def signed_by(keys, label, signed):
    for key in keys[:-1]:
        try:
            return verify(SIGNATURES, split(key), label, signed)
        except Failure:
            continue
    return verify(SIGNATURES, split(keys[-1]), label, signed)


def read_charter(data):
    charter = Charter(*split(data, sized(16), sized(32), u64, split))
    need(1 <= len(charter.keys) <= 4)
    return charter


def unverified_charter(signed):
    return read_charter(split(signed, bytes, bytes)[0])


def first_charter(deployment, signed):
    charter = unverified_charter(signed)
    signed_by(charter.keys, "ska/v2 charter", signed)
    need(charter == (deployment, digest("ska/v2 key id", charter.keys[0]), 1, charter.keys[:1]))
    return charter


def follow(charter, later):
    for signed in later:
        if unverified_charter(signed).number > charter.number:
            new = read_charter(signed_by(charter.keys, "ska/v2 charter", signed))
            need(new[:3] == (charter.deployment, charter.origin, charter.number + 1))
            charter = new
    return charter


def covers(warrant, name):
    if warrant.power in ("token", "admin"):
        return name.startswith(warrant.name)
    return warrant.power in ("voucher", "device") and name == warrant.name


def check_card(charter, name, fingerprint, warrants, attestation):
    """The fingerprints that the card replaces."""
    need(len(warrants) in (1, 2))
    keys, last = charter.keys, None
    for signed in warrants:
        body = signed_by(keys, "ska/v2 warrant", signed)
        warrant = Warrant(*split(body, sized(16), text, text, bytes, many(sized(32))))
        need(warrant.deployment == charter.deployment)
        if last:
            need(last.power == "admin" and covers(last, warrant.name))
            need(warrant.power in ("voucher", "token") and not warrant.replaces)
        keys, last = [warrant.subject], warrant
    need(covers(last, name) and last.power != "admin")
    if last.power == "device":
        need(last.subject == fingerprint)
    else:
        statement = join(charter.deployment, name, fingerprint)
        need(signed_by(keys, "ska/v2 attestation", attestation) == statement)
    return [] if last.power == "token" else last.replaces
