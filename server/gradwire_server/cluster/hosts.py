"""The hosts, which are named actors: how they are found, placed and called."""

import hashlib
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import ray
from ray.exceptions import RayActorError

from gradwire_engine.core.errors import BusyError
from gradwire_server.cluster.waiting import waited
from gradwire_server.protocol.problems import Problem
from gradwire_server.sessions.tenant import Tenant
from gradwire_server.settings import Settings

R = TypeVar("R")

NAMESPACE = "gradwire"
REGISTRY = "registry"
"""The host that opens and lists sessions, knows the published models, and keeps the sessions that are not durable."""
PATIENCE_SECONDS = 60

_SHARED_BYTES = 512 << 20
_ROOM = 4  # for a large session's optimizer, gradients and plans, as a multiple of what it holds


class Moved(NamedTuple):
    """An answer: ask this host, which may be the same one, if it has only now taken the session up."""

    host: str


class Interrupted(BusyError):
    code = "interrupted"

    def __init__(self) -> None:
        super().__init__("the session's host is coming back; a repeat with the same Idempotency-Key is safe")


def reserved_by(host: str) -> int:
    """The memory that Ray sets aside for it. A large one says that in its name, so that anyone can start it."""
    return int(host.split("/")[1]) if is_dedicated(host) else _SHARED_BYTES


def is_dedicated(host: str) -> bool:
    return host.startswith("large/")


class Hosts:
    def __init__(self, settings: Settings, actor: Any) -> None:
        self._settings, self._actor, self._handles = settings, actor, dict[str, Any]()
        self.shared = [f"shared/{number}" for number in range(settings.hosts)]

    def __getitem__(self, host: str) -> Any:
        """It is started if it is not there. Ray starts it again whenever it dies."""
        if (handle := self._handles.get(host)) is None:
            placement = {"num_cpus": 0, "memory": reserved_by(host), "scheduling_strategy": "SPREAD"}
            life = {"lifetime": "detached", "max_restarts": -1, "max_concurrency": 100_000}
            actor = self._actor.options(name=host, namespace=NAMESPACE, get_if_exists=True, **placement, **life)
            self._handles[host] = handle = actor.remote(host, self._settings)
        return handle

    def is_known(self, host: str) -> bool:
        return host in self._handles

    def forget(self, host: str) -> None:
        self._handles.pop(host, None)

    def owner_for(self, tenant: str, session: str, size: int, owner: str | None = None) -> str:
        """Small sessions share a few hosts. A large one has its own, on a node with room, if any node is that large."""
        if size >= self._settings.large_session:
            if owner and is_dedicated(owner) and size * _ROOM <= 2 * reserved_by(owner):
                return owner
            largest = max(node["Resources"].get("memory", 0) for node in ray.nodes() if node["Alive"])
            if size * _ROOM <= largest / 2:
                return f"large/{size * _ROOM}/{secrets.token_hex(8)}"
        if owner and (owner in self.shared or is_dedicated(owner)):
            return owner
        digest = hashlib.blake2b(f"{tenant}/{session}".encode(), digest_size=8).digest()
        return self.shared[int.from_bytes(digest) % len(self.shared)]

    def visit(self, host: str, tenant: str, session: str, work: Callable[[Tenant], R]) -> R | Moved:
        """Run `work` where the session is. It blocks."""
        try:
            answer: R | Moved | Problem = waited(self[host].visit.remote(tenant, session, work))
        except RayActorError:
            self.forget(host)
            raise Interrupted from None
        if isinstance(answer, Problem):
            raise answer.error()
        return answer
