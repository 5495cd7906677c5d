"""The vault whose keys never leave Cosmian KMS.

A key's owner can always make it exportable. So keys are made by an owner, if one is configured,
who lets the serving user decrypt with them and destroy them, and nothing else.
"""

import uuid
from collections.abc import Callable, Sequence
from contextlib import closing

from cryptography.hazmat.primitives.asymmetric import mlkem, x25519
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from ska.errors import ConfigError, Malformed
from ska.protocol.crypto import kem
from ska.protocol.crypto.secret import KEY_BYTES, Secret
from ska.server.vault import kmip
from ska.server.vault.kmip import Node, Result, enum, field, operation, structure
from ska.server.vault.kms_config import CosmianConfig

_KEMS = {
    "ML-KEM-512": (enum("CryptographicAlgorithm", "MLKEM_512"),),
    "ML-KEM-768": (enum("CryptographicAlgorithm", "MLKEM_768"),),
    "ML-KEM-1024": (enum("CryptographicAlgorithm", "MLKEM_1024"),),
    kem.X25519: (
        enum("CryptographicAlgorithm", "ECDH"),
        structure("CryptographicDomainParameters", enum("RecommendedCurve", "CURVE25519")),
    ),
}
_LOADERS: dict[str, Callable[[bytes], PrivateKeyTypes]] = {
    "ML-KEM-768": mlkem.MLKEM768PrivateKey.from_seed_bytes,
    "ML-KEM-1024": mlkem.MLKEM1024PrivateKey.from_seed_bytes,
    kem.X25519: x25519.X25519PrivateKey.from_private_bytes,
}
# A key is unusable until this date, so it lies further back than any clock is wrong.
_ACTIVE = kmip.typed("ActivationDate", "DateTime", "2020-01-01T00:00:00Z")
# Sensitive alone would allow an export under another key.
_NO_EXPORT = field("Extractable", False), field("Sensitive", True)
_ENCRYPT, _DECRYPT = 0x4, 0x8
_PUBLIC_SUFFIX = "_pk"
_NONCE_BYTES = 12
_GRANTED = "decrypt", "revoke", "destroy"


class CosmianVault:
    def __init__(self, settings: CosmianConfig) -> None:
        self._settings = settings
        self._client = kmip.Client(settings)

    def check(self, kem_name: str) -> None:
        if kem_name not in _KEMS:
            raise ConfigError(
                f"Cosmian KMS cannot hold {kem_name} keys; choose a scheme whose shares use only "
                f"{', '.join(_KEMS)}, or another vault"
            )
        kem.find(kem_name)

    def create_wrap_key(self, kem_name: str) -> tuple[str, bytes]:
        self.check(kem_name)
        handle = f"ska-wrap-{uuid.uuid4()}"
        create = operation(
            "CreateKeyPair",
            structure("CommonAttributes", _ACTIVE, *_KEMS[kem_name]),
            structure("PrivateKeyAttributes", _usage(_DECRYPT), *_NO_EXPORT, _id(handle)),
            structure("PublicKeyAttributes", _usage(_ENCRYPT)),
        )
        get = operation("Get", _id(handle + _PUBLIC_SUFFIX), enum("KeyWrapType", "NotWrapped"))
        got = self._create(create, get, handle, handle + _PUBLIC_SUFFIX)
        material = "PublicKey", "KeyBlock", "KeyValue", "KeyMaterial"
        public = got.bytes(*material, "QString") if kem_name == kem.X25519 else got.bytes(*material)
        # ML-KEM's comes as a SubjectPublicKeyInfo, which ends with the raw key.
        size = kem.find(kem_name).public_bytes
        if len(public) < size:
            raise kmip.garbled()
        return handle, public[-size:]

    def import_wrap_key(self, kem_name: str, private: Secret) -> str:
        if kem_name not in _LOADERS:
            raise ConfigError(f"Cosmian KMS cannot import {kem_name} keys; choose another vault")
        der = _LOADERS[kem_name](private.reveal()).private_bytes(
            Encoding.DER, PrivateFormat.PKCS8, NoEncryption()
        )
        handle, kind = f"ska-wrap-{uuid.uuid4()}", enum("ObjectType", "PrivateKey")
        block = structure(
            "KeyBlock",
            enum("KeyFormatType", "PKCS8"),
            structure("KeyValue", field("KeyMaterial", der)),
            _KEMS[kem_name][0],
        )
        attributes = kind, _ACTIVE, *_KEMS[kem_name], _usage(_DECRYPT), *_NO_EXPORT
        key = structure("Attributes", *attributes), structure("PrivateKey", block)
        look = operation("GetAttributes", _id(handle))
        self._create(operation("Import", _id(handle), kind, *key), look, handle).check()
        return handle

    def unwrap(self, items: Sequence[tuple[str, str, bytes]]) -> tuple[list[Secret], Secret]:
        batch = [
            operation("Decrypt", _id(handle), field("Data", data)) for handle, _, data in items
        ]
        batch.append(operation("RNGRetrieve", field("DataLength", KEY_BYTES)))
        *opened, root = self._client.batch(batch)
        if any(map(_is_bad_share, opened)):
            raise Malformed
        return list(map(_secret, opened)), _secret(root)

    def protect(self, storage_key: Secret) -> tuple[str, bytes]:
        handle = f"ska-storage-{uuid.uuid4()}"
        symmetric = enum("ObjectType", "SymmetricKey")
        aes = enum("CryptographicAlgorithm", "AES"), field("CryptographicLength", 256)
        attributes = _ACTIVE, *aes, _usage(_ENCRYPT | _DECRYPT), *_NO_EXPORT, _id(handle)
        create = operation("Create", symmetric, structure("Attributes", symmetric, *attributes))
        encrypt = operation("Encrypt", _id(handle), field("Data", storage_key.reveal()))
        sealed = self._create(create, encrypt, handle)
        parts = "IVCounterNonce", "Data", "AuthenticatedEncryptionTag"
        return handle, b"".join(map(sealed.bytes, parts))

    def release(self, handle: str, protected: bytes) -> Secret:
        end = _NONCE_BYTES + KEY_BYTES
        decrypt = operation(
            "Decrypt",
            _id(handle),
            field("Data", protected[_NONCE_BYTES:end]),
            field("IVCounterNonce", protected[:_NONCE_BYTES]),
            field("AuthenticatedEncryptionTag", protected[end:]),
        )
        return _secret(self._client.batch([decrypt])[0])

    def destroy(self, handle: str) -> None:
        why = structure("RevocationReason", enum("RevocationReasonCode", "Superseded"))
        with_public_key = field("Cascade", True)
        # An active key cannot be destroyed. And Destroy says "not found" of a key that we may not
        # touch as well, so only Decrypt can tell that it is gone.
        _, destroyed, probed = self._client.batch(
            [
                operation("Revoke", _id(handle), why, with_public_key),
                operation("Destroy", _id(handle), field("Remove", True), with_public_key),
                operation("Decrypt", _id(handle), field("Data", bytes(KEY_BYTES))),
            ]
        )
        if probed.reason != "Item_Not_Found":
            destroyed.check()

    def stay_signed_in(self) -> None:
        """Neither a certificate nor Cosmian's API token can be renewed."""

    def close(self) -> None:
        self._client.close()

    def _create(self, create: Node, use: Node, *made: str) -> Result:
        """Run `create`, which makes the objects `made`, and return the result of `use`."""
        separate = self._settings.owner_certificate is not None
        settings = self._settings.as_owner() if separate else self._settings
        with closing(kmip.Client(settings)) as owner:
            created, used = owner.batch([create, use])
            created.check()
            if separate:
                for handle in made:
                    owner.grant(handle, self._settings.user(), _GRANTED)
        return used


def _id(handle: str) -> Node:
    return field("UniqueIdentifier", handle)


def _usage(mask: int) -> Node:
    return field("CryptographicUsageMask", mask)


def _is_bad_share(result: Result) -> bool:
    return result.reason == "Cryptographic_Failure"


def _secret(result: Result) -> Secret:
    secret = Secret(result.bytes("Data"))
    if len(secret) != KEY_BYTES:
        raise kmip.garbled()
    return secret
