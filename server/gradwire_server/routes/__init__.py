"""The ways in. Importing this package fills `table.ENDPOINTS`."""

from gradwire_server.routes import calls, jobs, models, service, sessions

__all__ = ["calls", "jobs", "models", "service", "sessions"]
