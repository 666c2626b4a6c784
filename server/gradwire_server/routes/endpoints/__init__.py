"""The handlers. Importing this package registers them in `table.ENDPOINTS`."""

from gradwire_server.routes.endpoints import calls, jobs, models, service, sessions, tensors

__all__ = ["calls", "jobs", "models", "service", "sessions", "tensors"]
