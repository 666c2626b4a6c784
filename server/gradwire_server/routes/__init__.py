"""The ways in: HTTP, the channel and UM-Bridge, over one table of endpoints."""

from gradwire_server.routes import endpoints

__all__ = ["endpoints"]
