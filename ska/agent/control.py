"""How `ska agent --reload` reaches the running agent. To connect is to ask for a reload."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from ska.agent.folder import Folder
from ska.common import files
from ska.errors import ConfigError, SkaError, Unavailable

_DONE = "reloaded"
_SECONDS = 60


@contextmanager
def _address(folder: Folder) -> Iterator[str]:
    """A socket's path holds 107 bytes, which a home's may pass."""
    descriptor = os.open(folder.running, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/control"
    finally:
        os.close(descriptor)


@asynccontextmanager
async def serving(folder: Folder, reload: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    async def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            await reload()
            writer.write(_DONE.encode())
        except SkaError as error:
            writer.write(str(error).encode())
        finally:
            writer.close()

    path, sock = os.path.join(folder.running, "control"), socket.socket(socket.AF_UNIX)
    try:
        with suppress(FileNotFoundError):
            os.unlink(path)
        with _address(folder) as address:
            sock.bind(address)
    except OSError as error:
        sock.close()
        raise files.failure("create", path, error) from None
    # Its own clean-up would look at the socket's address, whose descriptor is another's by now.
    server = await asyncio.start_unix_server(answer, sock=sock, cleanup_socket=False)
    try:
        yield
    finally:
        server.close()
        with suppress(OSError):
            os.unlink(path)


def reload(folder: Folder) -> None:
    """Return once the new settings are in force."""
    try:
        with socket.socket(socket.AF_UNIX) as sock, _address(folder) as address:
            sock.settimeout(_SECONDS)
            sock.connect(address)
            with sock.makefile(errors="replace") as answers:
                answer = answers.read()
    except FileNotFoundError, ConnectionRefusedError:
        raise Unavailable(f"no agent is running on {folder.home}; start one") from None
    except TimeoutError:
        answer = ""
    except OSError as error:
        raise files.failure("open", folder.running, error) from None
    if not answer:
        raise Unavailable("the agent did not finish the reload; see its log")
    if answer != _DONE:
        raise ConfigError(f"{answer} (the old settings stay in force)")
