"""The key server."""

from ska.server.api import Server

__all__ = ["Server"]
