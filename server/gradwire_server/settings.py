"""A server's settings. Each is read from a `GRADWIRE_*` variable, and described in docs/operating.md."""

import re
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from gradwire_engine.core.context import DEFAULT_CONTEXT, CallContext
from gradwire_engine.core.errors import GraphError
from gradwire_engine.core.limits import MAX_NESTING, Limits, MemoryBudget

KEYLESS_TENANT = "default"
"""The tenant that owns every session on a server without API keys."""

_DEFAULT_LIMITS = Limits()


def _split_commas(value: object) -> object:
    """Split a list of hosts or origins, and write each as a browser would send it."""
    return [item.strip().rstrip("/").lower() for item in value.split(",")] if isinstance(value, str) else value


CommaSeparated: TypeAlias = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_commas)]
Seconds: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost" or host.endswith(".localhost")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="GRADWIRE_", env_ignore_empty=True, hide_input_in_errors=True)

    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    threads: PositiveInt | None = None
    linger: Annotated[float, Field(ge=0, le=0.1)] = 0.0005
    log_level: Literal["info", "warning", "error"] = "info"

    data: Path | None = Path("gradwire-data")
    database: SecretStr = SecretStr("")
    sync: bool = False
    idle_seconds: Seconds = 300
    session_ttl: Seconds | None = None
    tape_seconds: Seconds = 600

    ray: str | None = None
    hosts: Annotated[int, Field(ge=1, le=1024)] = 2
    large_session: ByteSize = ByteSize(256 << 20)

    api_keys: SecretStr = SecretStr("")
    insecure: bool = False
    allowed_hosts: CommaSeparated = ()
    cors_origins: CommaSeparated = ()

    max_body: ByteSize = ByteSize(1 << 30)
    max_nesting: Annotated[int, Field(ge=4, le=MAX_NESTING)] = _DEFAULT_LIMITS.nesting
    max_nodes: PositiveInt = _DEFAULT_LIMITS.nodes
    max_tensor: ByteSize = ByteSize(_DEFAULT_LIMITS.tensor_bytes)
    max_session: ByteSize = ByteSize(_DEFAULT_LIMITS.model_bytes)
    max_memory: ByteSize | None = None
    max_sessions: PositiveInt = 10_000
    max_jobs: PositiveInt = 32
    max_calls: Annotated[int, Field(ge=4)] = 256
    max_call_seconds: Seconds = 600

    @classmethod
    def read(cls, **given: Any) -> Self:
        """Read the variables, over which `given` has priority. A fault is reported in one line."""
        try:
            return cls(**given)
        except ValidationError as error:
            first = error.errors()[0]
            variable = f"GRADWIRE_{first['loc'][0]}: ".upper() if first["loc"] else ""
            raise GraphError(variable + first["msg"].removeprefix("Value error, ")) from None

    @classmethod
    def private(cls) -> Self:
        """Return the settings for computing in the caller's process. They keep the environment's limits and threads.

        Nothing is stored, and there is no busy polling, which would hog the caller's GIL.
        """
        empty = SecretStr("")
        return cls.read(
            host="127.0.0.1", data=None, database=empty, ray=None, api_keys=empty, cors_origins=(), linger=0
        )

    def new_context(self) -> CallContext:
        """Return the context from which a server derives those of its calls and jobs.

        Without `max_memory`, all the servers in one process share the default budget, as they share the machine.
        """
        limits = Limits(self.max_tensor, self.max_session, self.max_nodes, self.max_nesting)
        return CallContext(limits, MemoryBudget(self.max_memory) if self.max_memory else DEFAULT_CONTEXT.budget)

    @property
    def tenants_by_key(self) -> dict[str, str]:
        return _parse_api_keys(self.api_keys)

    @field_validator("api_keys")
    @classmethod
    def _check_api_keys(cls, keys: SecretStr) -> SecretStr:
        _parse_api_keys(keys)
        return keys

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.ray and not self.database:
            raise ValueError("a cluster keeps its sessions in PostgreSQL; set GRADWIRE_DATABASE to its URL")
        if not (is_loopback(self.host) or self.tenants_by_key or self.insecure):
            raise ValueError(
                f"with no keys, anyone who can reach {self.host!r} could use every session; "
                "set GRADWIRE_API_KEYS, or pass --insecure if something else keeps strangers out"
            )
        return self


def _parse_api_keys(keys: SecretStr) -> dict[str, str]:
    """Return the tenant of each key. Errors never quote an entry, since a typo may have put a key anywhere in it."""
    tenants: dict[str, str] = {}
    for number, entry in enumerate(keys.get_secret_value().split(",") if keys else (), 1):
        match = re.fullmatch(r"\s*([\w.-]{1,64})\s*:\s*([!-~]+)\s*", entry)
        if not match:
            raise ValueError(f"entry {number} is not of the form tenant:key")
        tenant, key = match.groups()
        if tenants.setdefault(key, tenant) != tenant:
            raise ValueError(f"entry {number} has the key of another tenant")
    return tenants
