"""A throwaway MIT Kerberos realm on loopback, as a baseline for the rate of session keys."""

import os
import secrets
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.baselines.programs import ProgramError, locate, once_started, run
from ska.common.addresses import free_port

PROGRAMS = ("kdb5_util", "kadmin.local", "krb5kdc", "kinit", "kvno")
REMEDY = "on Debian, install krb5-kdc, krb5-admin-server and krb5-user"
REALM = "BENCH.TEST"
SERVICE = f"service/bob@{REALM}"

_CLIENT_CONFIG = """\
[libdefaults]
default_realm = {realm}
dns_lookup_kdc = false
dns_canonicalize_hostname = false
[realms]
{realm} = {{
    kdc = 127.0.0.1:{port}
}}
"""
_KDC_CONFIG = """\
[kdcdefaults]
kdc_listen = 127.0.0.1:{port}
kdc_tcp_listen = 127.0.0.1:{port}
[realms]
{realm} = {{
    database_name = {folder}/principals
    key_stash_file = {folder}/stash
}}
[logging]
kdc = FILE:{log}
"""


class Realm:
    """A user who holds a ticket-granting ticket, and a KDC to show it to."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment

    def fetch_tickets(self, count: int) -> None:
        """Get `count` service tickets in turn, each with a new session key, and store none."""
        output = run(["kvno", "--no-store", *[SERVICE] * count], env=self._environment)
        if (fetched := output.count(b"kvno = ")) != count:
            raise ProgramError(f"kvno fetched {fetched} tickets, not {count}")


@contextmanager
def realm(folder: Path, log: str = os.devnull) -> Iterator[Realm]:
    """Run a KDC with MIT's defaults. It logs nothing, which only makes it faster."""
    port = free_port()
    keytab = folder / "alice.keytab"
    for name, text in ("krb5.conf", _CLIENT_CONFIG), ("kdc.conf", _KDC_CONFIG):
        (folder / name).write_text(text.format(realm=REALM, port=port, folder=folder, log=log))
    environment = os.environ | {
        "KRB5_CONFIG": str(folder / "krb5.conf"),
        "KRB5_KDC_PROFILE": str(folder / "kdc.conf"),
        "KRB5CCNAME": f"FILE:{folder}/tickets",
        "KRB5RCACHEDIR": str(folder),
        "LC_ALL": "C",
    }
    password = f"{secrets.token_hex()}\n".encode()
    run(["kdb5_util", "create", "-s"], env=environment, stdin=2 * password)
    for command in (
        ["addprinc", "-randkey", "alice"],
        ["addprinc", "-randkey", SERVICE],
        ["ktadd", "-k", str(keytab), "alice"],
    ):
        run(["kadmin.local", "-p", "admin", *command], env=environment)
    with subprocess.Popen(
        [locate("krb5kdc"), "-n"], env=environment, stderr=subprocess.DEVNULL
    ) as kdc:
        try:
            once_started(kdc, lambda: run(["kinit", "-k", "-t", keytab, "alice"], env=environment))
            yield Realm(environment)
        finally:
            kdc.terminate()
