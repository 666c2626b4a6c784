"""The ways in. Importing this package fills `table.ENDPOINTS`."""

from gradwire_server.routes import calls, jobs, service, sessions

__all__ = ["calls", "jobs", "service", "sessions"]
