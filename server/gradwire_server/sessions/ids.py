"""Names for sessions, jobs, tapes and requests."""

import secrets


def new_id() -> str:
    return secrets.token_hex(8)
