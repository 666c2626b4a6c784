"""The hosts, which are named actors: how they are found, started and called."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import ray
from ray.exceptions import RayActorError

from gradwire_engine.core.errors import BusyError
from gradwire_server.cluster.placing import Placing, reserved_by
from gradwire_server.cluster.waiting import waited
from gradwire_server.protocol.problems import Problem
from gradwire_server.sessions.tenant import Tenant
from gradwire_server.settings import Settings

R = TypeVar("R")

NAMESPACE = "gradwire"
PATIENCE_SECONDS = 60


class Moved(NamedTuple):
    """An answer: ask this host, which may be the same one, if it has only now taken the session up."""

    host: str


class Interrupted(BusyError):
    code = "interrupted"

    def __init__(self) -> None:
        super().__init__("the session's host is coming back; a repeat with the same Idempotency-Key is safe")


class Hosts:
    def __init__(self, settings: Settings, actor: Any) -> None:
        self._settings, self._actor, self._handles = settings, actor, dict[str, Any]()
        self.placing = Placing(settings, _free_memory)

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


def _free_memory() -> float:
    """What some node surely has. Ray tells only what is free on all of them together."""
    nodes = [size for node in ray.nodes() if node["Alive"] and (size := node["Resources"].get("memory", 0))] or [0]
    free = ray.available_resources().get("memory", 0)
    return float(max(free / len(nodes), max(nodes) - (sum(nodes) - free)))
