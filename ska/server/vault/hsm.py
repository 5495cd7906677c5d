"""The wrapper that is a PKCS#11 token.

Each data key has an AES key of its own in the token, so destroying that erases every copy of what
it sealed. It encrypts two random blocks, once, and the vault authenticates the result. So plain CBC
is enough, which modules agree on, as they do not on who picks GCM's nonce.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from ska.errors import ConfigError
from ska.protocol.crypto.secret import KEY_BYTES, Secret
from ska.server.vault import KeyLost, VaultUnavailable, outage
from ska.server.vault.kms_config import Pkcs11Config

try:
    import pkcs11
    from pkcs11 import Attribute, KeyType, Mechanism, MechanismFlag, ObjectClass, PKCS11Error
except ImportError:
    raise ConfigError(
        'PKCS#11 needs python-pkcs11, which is missing; run `pip install ".[pkcs11]"` in a clone'
    ) from None


_CBC: dict[str, Any] = {"mechanism": Mechanism.AES_CBC, "mechanism_param": bytes(16)}
_UNREADABLE = {Attribute.PRIVATE: True, Attribute.SENSITIVE: True, Attribute.EXTRACTABLE: False}


class _Login:
    """PKCS#11 has one login for a whole process, so its threads take turns at one session."""

    def __init__(self) -> None:
        self.turn = threading.Lock()
        self._kept: tuple[Pkcs11Config, pkcs11.Session] | None = None
        self._module: Any = None
        self._refused: list[tuple[Pkcs11Config, Secret]] = []

    def run[T](self, settings: Pkcs11Config, work: Callable[[pkcs11.Session], T]) -> T:
        if self._kept and self._kept[0] == settings:
            # A session that has outlived its token may fail in any way, even by finding no key.
            with suppress(PKCS11Error):
                return work(self._kept[1])
        self._kept = None
        if self._module:
            # This ends the login, and makes the module look for its tokens anew.
            with suppress(PKCS11Error):
                self._module.finalize()
        self._kept = settings, self._open(settings)
        return work(self._kept[1])

    def _open(self, settings: Pkcs11Config) -> pkcs11.Session:
        pin = settings.pin()
        # A token locks itself after a few wrong PINs, which health checks would soon have sent.
        if (settings, pin) in self._refused:
            raise pkcs11.PinIncorrect
        self._module = pkcs11.lib(str(settings.module))
        token: pkcs11.Token = self._module.get_token(token_label=settings.token)
        if token.flags & pkcs11.TokenFlag.USER_PIN_FINAL_TRY:
            raise ConfigError(
                f"one more wrong PIN would lock the PKCS#11 token {settings.token}; "
                f"check {settings.pin_file}, and log in once with the token's own tool"
            )
        try:
            return token.open(rw=True, user_pin=pin.reveal().decode())
        except pkcs11.PinIncorrect:
            self._refused.append((settings, pin))
            raise


_LOGIN = _Login()


class Hsm:
    kind = "pkcs11"

    def __init__(self, settings: Pkcs11Config) -> None:
        self._settings = settings

    def __str__(self) -> str:
        return f"the PKCS#11 token {self._settings.token}"

    def create(self, name: str) -> tuple[Secret, bytes]:
        data_key = os.urandom(KEY_BYTES)

        def generate(session: pkcs11.Session) -> None:
            # A first try may have made the key before its session broke.
            if not _keys(session, name):
                session.generate_key(
                    KeyType.AES,
                    256,
                    id=name.encode(),
                    label=name,
                    store=True,
                    capabilities=MechanismFlag.ENCRYPT | MechanismFlag.DECRYPT,
                    template=_UNREADABLE,
                )

        self._run(generate)
        return Secret(data_key), self._run(lambda it: _key(it, name).encrypt(data_key, **_CBC))

    def unwrap(self, name: str, wrapped: bytes) -> Secret:
        return Secret(self._run(lambda it: _key(it, name).decrypt(wrapped, **_CBC)))

    def destroy(self, name: str) -> None:
        with suppress(KeyLost):
            self._run(lambda it: _key(it, name).destroy())

    def close(self) -> None:
        """The login is the process's, and ends with it."""

    def _run[T](self, work: Callable[[pkcs11.Session], T]) -> T:
        """A call has its own thread, as a module may hang.

        It may also leave errors in OpenSSL's queue, which would fail this thread's next use of TLS.
        """
        seconds = self._settings.timeout
        result: Future[T] = Future()

        def call() -> None:
            if _LOGIN.turn.acquire(timeout=seconds):
                try:
                    result.set_result(_LOGIN.run(self._settings, work))
                except Exception as error:
                    result.set_exception(error)
                finally:
                    _LOGIN.turn.release()

        threading.Thread(target=call, daemon=True).start()
        try:
            with outage():
                return result.result(seconds)
        except PKCS11Error as error:
            raise self._explain(error) from None
        except TimeoutError:
            raise VaultUnavailable(
                f"{self} did not answer in {seconds:g} s; check it, or raise `timeout` in its file"
            ) from None

    def _explain(self, error: PKCS11Error) -> VaultUnavailable:
        module, cause = self._settings.module, " ".join(str(error).split()) or type(error).__name__
        match error:
            case pkcs11.NoSuchKey():
                return KeyLost(
                    f"{self} lacks a key that the store needs; check `token`, "
                    "or restore the token from its backup"
                )
            case pkcs11.NoSuchToken():
                problem = f"is not among those of {module}; check `token`, and that it is connected"
            case pkcs11.MultipleTokensReturned():
                problem = "shares its label with another; give it one of its own"
            case pkcs11.PinIncorrect() | pkcs11.PinInvalid() | pkcs11.PinLenRange():
                problem = f"refuses the PIN in {self._settings.pin_file}; correct it"
            case pkcs11.PinLocked() | pkcs11.PinExpired():
                problem = f"takes its PIN no more ({cause}); have its security officer reset that"
            case _:
                problem = f"failed ({cause}); check the module {module}, its settings and its log"
        return VaultUnavailable(f"{self} {problem}")


def _keys(session: pkcs11.Session, name: str) -> list[Any]:
    wanted = {Attribute.CLASS: ObjectClass.SECRET_KEY, Attribute.LABEL: name}
    return list(session.get_objects(wanted))


def _key(session: pkcs11.Session, name: str) -> Any:
    return session.get_key(ObjectClass.SECRET_KEY, KeyType.AES, name)
