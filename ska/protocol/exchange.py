"""The exchange that enrolment and rekey share: a proposal from the device, a grant in return.

    device                                  server
    E1 propose          -- proposal -->     E2 Proposal.decode, the vault, combine_shares
                                            E3 stretch, create_grant
    E4 stretch, consume_grant  <-- grant --

`prior` is the secret that both already share: the invite's, or one from the chain.
"""

from collections.abc import Sequence
from typing import NamedTuple

from argon2.low_level import Type, hash_secret_raw

from ska.errors import Malformed, Refused
from ska.protocol import identity, labels, shares
from ska.protocol import observer as stages
from ska.protocol.chain import Chain
from ska.protocol.crypto import kem
from ska.protocol.crypto.secret import KEY_BYTES, Random, Secret
from ska.protocol.crypto.symmetric import combine, derive, digest, seal, unseal
from ska.protocol.encoding import join, sized, split
from ska.protocol.links import Span, server_link
from ska.protocol.observer import Observer
from ska.protocol.reasons import Reason
from ska.protocol.rejoin import Papers
from ska.protocol.scheme import Cost, Scheme, Terms
from ska.protocol.structures import pack, unpack
from ska.protocol.tree import Link

# Room in a request for framing, signing keys and signatures, or for the statements of a sync.
_REQUEST_SLACK = 64 * 1024


class Proposal(NamedTuple):
    terms_digest: bytes
    wrapped: tuple[bytes, ...]
    ephemeral: tuple[bytes, ...]

    def encode(self) -> bytes:
        return join(self.terms_digest, join(*self.wrapped), join(*self.ephemeral))

    @classmethod
    def decode(cls, data: bytes, terms: Terms) -> Proposal:
        """Step E2. `terms` come from the server's own records."""
        terms_digest, wrapped, ephemeral = split(data, 3)
        if terms_digest != terms.digest():
            raise Refused(Reason.TERMS)
        scheme = terms.scheme
        publics = split(ephemeral, len(scheme.kems))
        for name, public in zip(scheme.kems, publics, strict=True):
            kem.check_size(name, public, kem.find(name).public_bytes)
        return cls(terms_digest, tuple(split(wrapped, len(scheme.shares))), tuple(publics))

    def vault_inputs(self, scheme: Scheme) -> list[tuple[str, bytes]]:
        pairs = zip(scheme.shares, self.wrapped, strict=True)
        return [(name, shares.vault_input(name, wrapped)) for name, wrapped in pairs]


class Combined(NamedTuple):
    """The shares and the prior secret as one, and the digest of what was proposed."""

    secret: Secret
    digest: bytes


class Proposed(NamedTuple):
    """What the device keeps until the grant comes."""

    combined: Combined
    ephemeral: tuple[Secret, ...]


class Agreement(NamedTuple):
    chain: Chain
    link: Link
    papers: Papers | None = None


def request_limit(scheme: Scheme) -> int:
    """A bound on any request from a device of this scheme, or any offer to one."""
    kems = map(kem.find, scheme.kems)
    own_keys = sum(3 * each.public_bytes + each.ciphertext_bytes for each in kems)
    return _REQUEST_SLACK + own_keys + sum(map(shares.wrapped_bytes, scheme.shares))


def propose(
    terms: Terms,
    wrap_keys: Sequence[shares.WrapKey],
    fingerprint: bytes,
    prior: Secret,
    random: Random,
    observer: Observer,
) -> tuple[Proposed, bytes]:
    """Step E1."""
    scheme, terms_digest = terms.scheme, terms.digest()
    keys = {key.kem: key for key in wrap_keys}
    with observer.stage(stages.KEY_GENERATION):
        privates, publics = identity.generate_keys(scheme.kems, random, observer)
    with observer.stage(stages.SECRET_GENERATION):
        secrets = [Secret(random(KEY_BYTES)) for _ in scheme.shares]
    with observer.stage(stages.WRAP):
        wrapped = tuple(
            shares.wrap(keys[name], secrets[position], terms_digest, position)
            for position, name in enumerate(scheme.shares)
        )
    for name, share, box in zip(scheme.shares, secrets, wrapped, strict=True):
        observer.material("share", name, share.reveal())
        observer.material("wrapped share", name, box)
    proposal = Proposal(terms_digest, wrapped, publics)
    return Proposed(_combine(proposal, fingerprint, prior, secrets), privates), proposal.encode()


def combine_shares(
    scheme: Scheme,
    proposal: Proposal,
    opened: Sequence[Secret],
    fingerprint: bytes,
    prior: Secret,
) -> Combined:
    """Step E2. `opened` is the vault's answer to `proposal.vault_inputs`."""
    secrets = [
        shares.unwrap(name, proposal.wrapped[at], opened[at], proposal.terms_digest, at)
        for at, name in enumerate(scheme.shares)
    ]
    return _combine(proposal, fingerprint, prior, secrets)


def stretch(combined: Combined, cost: Cost, observer: Observer) -> Secret:
    """Return the derived key. It is a step of its own because it may be costly."""
    with observer.stage(stages.DERIVE):
        derived = hash_secret_raw(
            combined.secret.reveal(),
            salt=combined.digest,
            time_cost=cost.passes,
            memory_cost=cost.memory_kib,
            parallelism=cost.lanes,
            hash_len=KEY_BYTES,
            type=Type.ID,
        )
    observer.material("combined secret", "", combined.secret.reveal())
    observer.material("derived key", "", derived)
    return Secret(derived)


def create_grant(
    scheme: Scheme,
    proposal: Proposal,
    combined: Combined,
    derived: Secret,
    root: Secret,
    span: Span,
    counter: int,
    random: Random,
) -> tuple[Agreement, bytes]:
    """Step E3. The new chain starts at `counter`, and the first link has `span`."""
    fresh, ciphertexts = identity.encapsulate_to(scheme.kems, proposal.ephemeral)
    transcript = digest(labels.TRANSCRIPT, combined.digest, ciphertexts, span.encode())
    key = combine(labels.GRANT_KEY, transcript, derived, *fresh)
    sealed = seal(key, labels.GRANT, root.reveal(), transcript, random)
    agreement = _agree(transcript, (root, derived, *fresh), span, counter)
    return agreement, join(ciphertexts, span.encode(), sealed)


def consume_grant(
    scheme: Scheme,
    proposed: Proposed,
    derived: Secret,
    grant: bytes,
    counter: int,
    observer: Observer,
) -> Agreement:
    """Step E4."""
    with observer.stage(stages.SYMMETRIC_KEY):
        if len(fields := split(grant)) not in (3, 4):
            raise Malformed
        ciphertexts, span, sealed = fields[:3]
        fresh = identity.decapsulate_with(scheme.kems, proposed.ephemeral, ciphertexts)
        transcript = digest(labels.TRANSCRIPT, proposed.combined.digest, ciphertexts, span)
        key = combine(labels.GRANT_KEY, transcript, derived, *fresh)
        root = Secret(sized(unseal(key, labels.GRANT, sealed, transcript), KEY_BYTES))
        agreement = _agree(transcript, (root, derived, *fresh), Span.decode(span), counter)
    observer.material("root key", "", root.reveal())
    # A reply that 0.1 stored, and that is repeated since, has none.
    return agreement._replace(papers=unpack(Papers, fields[3]) if fields[3:] else None)


def with_papers(grant: bytes, papers: Papers) -> bytes:
    """They are made from the agreement, and so come after it."""
    return grant + join(pack(papers))


def _combine(
    proposal: Proposal, fingerprint: bytes, prior: Secret, secrets: Sequence[Secret]
) -> Combined:
    proposed = digest(labels.PROPOSAL, fingerprint, proposal.encode())
    return Combined(combine(labels.COMBINED, proposed, prior, *secrets), proposed)


def _agree(transcript: bytes, secrets: Sequence[Secret], span: Span, counter: int) -> Agreement:
    master = combine(labels.MASTER, transcript, *secrets)
    chain = Chain(counter, derive(master, labels.CHAIN), derive(master, labels.MAC_KEY))
    return Agreement(chain, server_link(master, span))
