"""`ska.tls`: a connection is served only if it uses a fresh key of the right pair."""

import asyncio
import ssl

from ska import Device, tls
from ska.common.handshakes import psk_client, psk_of


def shake(client_context, server_context):
    """Return the server's end, or what either end raised."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client_context.wrap_bio(down, up), server_context.wrap_bio(up, down, server_side=True)
    errors = []
    for end in ends * 4:
        try:
            end.do_handshake()
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            errors.append(error)
    return next((error for error in errors if error.__cause__), errors[0]) if errors else ends[1]


async def with_asyncio(client_context, server_context):
    def greet(_, writer):
        writer.write(tls.client_name(writer.get_extra_info("ssl_object")).encode())
        writer.close()

    async def ask(address):
        reader, _writer = await asyncio.open_connection(*address, ssl=client_context)
        return await reader.read()

    async with await asyncio.start_server(greet, "127.0.0.1", ssl=server_context) as server:
        return await asyncio.gather(*(ask(server.sockets[0].getsockname()) for _ in range(5)))


def test_a_connection_that_does_not_use_the_key_is_refused(site):
    alice, bob, carol = (Device.open(site.homes[name]) for name in ("alice", "bob", "carol"))
    calling, serving = tls.client_context(alice, "bob"), tls.server_context(bob, ["Alice"])
    first, second = shake(calling, serving), shake(calling, serving)
    assert tls.client_name(first) == tls.client_name(second) == "alice"
    assert psk_of(first).key != psk_of(second).key
    assert asyncio.run(with_asyncio(calling, serving)) == [b"alice"] * 5

    spent = psk_client(lambda: (psk_of(first).identity, psk_of(first).key))
    assert isinstance(shake(spent, serving), ssl.SSLError)
    assert "not among" in str(shake(tls.client_context(carol, "bob"), serving))
    assert isinstance(shake(calling, tls.server_context(carol)), ssl.SSLError)
    assert "unknown" in str(shake(tls.client_context(alice, "nobody"), serving))

    other = alice.session("bob")
    assert "not for TLS" in str(
        shake(psk_client(lambda: (f"alice {other.id}", b"x" * 32)), serving)
    )
    assert bob.collect("alice", other.id).reveal() == other.reveal()

    keyless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    keyless.check_hostname, keyless.verify_mode = False, ssl.CERT_NONE
    certified = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certified.load_cert_chain(f"{bob.home}/agent/server.pem")
    assert isinstance(shake(keyless, certified), ssl.SSLObject)
    assert isinstance(shake(keyless, serving), ssl.SSLError)
    assert isinstance(shake(calling, certified), ssl.SSLCertVerificationError)
