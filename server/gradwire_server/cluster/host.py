"""A host: a server without HTTP, in a Ray actor, for the sessions that it owns."""

import asyncio
import functools
import logging
import os
import pickle
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import ray

from gradwire_engine.core.errors import GradwireError
from gradwire_engine.core.heap import share_one_heap
from gradwire_engine.model.snapshot import release
from gradwire_engine.model.warm_up import warm_up
from gradwire_engine.runtime.team import Team
from gradwire_server.cluster.crew import RayCrew, teach_ray_models
from gradwire_server.cluster.hosts import REGISTRY, Hosts, Interrupted
from gradwire_server.cluster.placing import keep_placing
from gradwire_server.cluster.tenant import SpreadTenant
from gradwire_server.logs import log_to_stdout
from gradwire_server.protocol.problems import INTERNAL, Problem, ReplacedError, UnknownSessionError
from gradwire_server.routes.dispatch import Call, Dispatcher
from gradwire_server.routes.table import BY_NAME
from gradwire_server.sessions.service import Service
from gradwire_server.sessions.tenant import Tenant
from gradwire_server.settings import Settings
from gradwire_server.store.postgres import PostgresStore
from gradwire_server.store.schema import sessions

logger = logging.getLogger("gradwire")


class Order(NamedTuple):
    """A call, as it travels from a replica."""

    endpoint: str
    path: Mapping[str, str]
    query: Mapping[str, str]
    tenant: str
    headers: Mapping[bytes, bytes]
    body: bytes
    """As the replica has read it, pickled."""
    digest: bytes
    size: float
    scheme: str


class Host:
    def __init__(self, name: str, settings: Settings) -> None:
        share_one_heap()
        log_to_stdout(settings.log_level)
        sys.setswitchinterval(0.001)
        teach_ray_models()
        warm_up()
        self._name, self._settings, self._hosts = name, settings, Hosts(settings, ACTOR)
        store = _patiently(lambda: PostgresStore(settings.database.get_secret_value(), name))
        is_mine = sessions.c.owner == name
        self._service = Service(
            settings,
            store,
            is_mine | sessions.c.owner.is_(None) if name == REGISTRY else is_mine,
            Team(settings.threads or _cores_of_this_node(), RayCrew()),
            functools.partial(SpreadTenant, host=name, hosts=self._hosts),
        )
        self._dispatcher = Dispatcher(settings, self._service)
        self._dispatcher.start()
        threading.Thread(target=self._keep_placing, name="gradwire-placing", daemon=True).start()

    async def settings(self) -> tuple[str, Settings]:
        return release(), self._settings

    async def answer(self, order: Order) -> object:
        """The reply, a `Problem`, or `Moved`."""
        endpoint, path = BY_NAME[order.endpoint], order.path
        call = Call(
            endpoint,
            path,
            order.query,
            order.tenant,
            order.headers,
            lambda: pickle.loads(order.body),
            bytes,
            order.size,
            asyncio.Future,
            order.scheme,
            order.digest,
        )
        session = path["id"] if "session" in endpoint.needs else None
        return await self._here(order.tenant, session, lambda: self._dispatcher.answer(call, lambda reply, _: reply))

    async def visit(self, tenant: str, session: str, work: Callable[[Tenant], object]) -> object:
        def visited() -> object:
            self._tenant(tenant)[session]
            return work(self._tenant(tenant))

        return await self._here(
            tenant, session, lambda: self._dispatcher.threads.run(visited, tenant, session, asyncio.Future)
        )

    async def adopt(self, tenant: str, session: str) -> None:
        """Before any call comes for it, so that its job goes on and its time to live runs."""
        await self.visit(tenant, session, lambda _: None)

    async def retire(self) -> None:
        await asyncio.to_thread(self._end)

    def _tenant(self, name: str) -> SpreadTenant:
        tenant = self._service.tenants.get(name)
        if not isinstance(tenant, SpreadTenant) or self._service.is_draining.is_set():  # its successor will answer
            raise Interrupted
        return tenant

    async def _here(self, tenant: str, session: str | None, answer: Callable[[], Awaitable[object]]) -> object:
        try:
            if tenant:
                self._tenant(tenant)
            if session is not None:
                with suppress(UnknownSessionError):
                    return await answer()
                if moved := await asyncio.to_thread(self._tenant(tenant).locate, session):
                    return moved
            return await answer()
        except ReplacedError:
            os._exit(1)  # Ray has another of this name, or will start one
        except GradwireError as error:
            return Problem.of(error)
        except Exception:
            logger.exception("a call met a fault")
            return INTERNAL

    def _keep_placing(self) -> None:
        if keep_placing(self._name, self._hosts, self._service):
            self._end()  # which frees what Ray has set aside; the next call starts it again

    def _end(self) -> None:
        self._service.close()
        ray.kill(ray.get_runtime_context().current_actor)


def _patiently(make: Callable[[], PostgresStore]) -> PostgresStore:
    """An actor whose constructor fails is not started again."""
    while True:
        try:
            return make()
        except GradwireError as error:
            logger.error("a host waits for its store: %s", error)
            time.sleep(1)


def _cores_of_this_node() -> int:
    node = ray.get_runtime_context().get_node_id()
    return max(1, int(next(n["Resources"].get("CPU", 1) for n in ray.nodes() if n["NodeID"] == node)))


ACTOR: Any = ray.remote(Host)
