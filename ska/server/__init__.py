"""The key server."""

from ska.server.admin.facade import Server

__all__ = ["Server"]
