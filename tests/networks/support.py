import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from ska.common.addresses import free_port
from tests.harness import agree
from tests.server.support import wait_for_metric


def serving(deploy, scheme="https", **settings):
    """A deployment of one node, with metrics, which is yet to start."""
    site = deploy(nodes=1, metrics=f"127.0.0.1:{free_port()}", **settings)
    site.port = site.server.config.listen.port
    site.configure(urls=[f"{scheme}://127.0.0.1:{site.port}"], listen=f"127.0.0.1:{site.port}")
    return site


def restart(site, **settings):
    site.nodes[0].stop()
    site.configure(**settings)
    site.start()


def use_everything(site):
    """Invite from afar, enrol with an invite and a token, agree, rekey, and watch a revocation."""
    operator = site.admin()
    alice = site.use(operator.invite("alice", site.file()).file)
    bob = site.use(operator.token("gw", site.file(), uses=1).file, name="gw-bob")
    agree(alice, bob), agree(bob, alice)
    alice.rekey()
    alice.sync(), bob.sync(), alice.sync()
    with ThreadPoolExecutor() as pool:
        watch = pool.submit(alice.watch)
        wait_for_metric(site, 1, "ska_watches")
        operator.revoke(bob.name)
        assert watch.result(30)
    alice.sync()
    assert [peer.status for peer in alice.peers()] == ["revoked"]


@contextmanager
def listening(serve):
    """Yield a port on which `serve(connection)` gets each connection, in a thread."""

    def one(connection):
        with connection, suppress(OSError):
            serve(connection)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=one, args=(server.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield server.getsockname()[1]
        finally:
            with suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)


def relay(port, recording):
    """For `listening`. `recording` gains a list for each connection, of (to the server?, bytes)."""

    def serve(connection):
        recording.append(pieces := [])

        def copy(source, target):
            with suppress(OSError):
                while data := source.recv(65536):
                    pieces.append((source is connection, data))
                    target.sendall(data)
                target.shutdown(socket.SHUT_WR)

        with socket.create_connection(("127.0.0.1", port)) as onward:
            threading.Thread(target=copy, args=(connection, onward), daemon=True).start()
            copy(onward, connection)

    return serve


def answering(status, body):
    """For `listening`: a web site that is not the key server."""

    def serve(connection):
        connection.sendall(
            b"HTTP/1.1 %d X\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"
            % (status, len(body))
            + body
        )
        while connection.recv(65536):
            pass

    return serve
