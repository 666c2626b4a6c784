"""What a host does of its own accord, round after round."""

import itertools
import time
from contextlib import suppress

from gradwire_engine.core.allowance import Allowance
from gradwire_engine.core.errors import BusyError
from gradwire_server.cluster.hosts import REGISTRY, Hosts
from gradwire_server.cluster.tenant import SpreadTenant
from gradwire_server.logs import logger
from gradwire_server.protocol.problems import UnknownSessionError
from gradwire_server.sessions.keeper import Keeper
from gradwire_server.sessions.service import Service
from gradwire_server.store.schema import sessions

_ROUND_SECONDS = 1
_LOADING_SECONDS = 120
_ROUNDS_A_SURVEY = _IDLE_ROUNDS = 10


def make_rounds(host: str, hosts: Hosts, service: Service) -> bool:
    """Until the service is drained; or, which gives true, until this host is no longer needed."""
    idle_rounds = 0
    for count in itertools.count():
        if service.is_draining.wait(_ROUND_SECONDS):
            break
        try:
            with Allowance(service.settings.limits):
                _pass_on(host, hosts, service)
                if host == REGISTRY and count % _ROUNDS_A_SURVEY == 0:
                    _survey(hosts, service)
        except Exception:
            logger.exception("a host's round met a fault")
        idle_rounds = 0 if any(_is_needed(session.keeper) for _, session in service.sessions()) else idle_rounds + 1
        if host not in (REGISTRY, *hosts.shared) and idle_rounds > _IDLE_ROUNDS:
            return True
    return False


def _is_needed(keeper: Keeper) -> bool:
    is_wanted = time.monotonic() - keeper.used < _LOADING_SECONDS
    return keeper.is_in_memory or is_wanted or bool(keeper.listing.ttl or keeper.listing.job)


def _pass_on(host: str, hosts: Hosts, service: Service) -> None:
    """Sessions that have outgrown this host, or lie on one that is no longer among the shared, or on the registry."""
    for tenant, session in service.sessions():
        assert isinstance(tenant, SpreadTenant)
        if (
            session.keeper.is_durable
            and (owner := hosts.owner_for(tenant.name, session.id, session.keeper.size, host)) != host
        ):
            logger.info("a session moves", extra={"session": session.id, "host": owner})
            with suppress(UnknownSessionError, BusyError):
                tenant.hand_over(session, owner)


def _survey(hosts: Hosts, service: Service) -> None:
    """Start the hosts that have work of their own, as after all of Ray has been restarted."""
    assert service.store is not None
    working = service.store.listings(sessions.c.job.is_not(None) | sessions.c.ttl.is_not(None))
    for owner in {listing.owner for listing in working if listing.owner}:
        hosts.forget(owner)
        hosts[owner]
    for tenant in service.tenants.values():
        tenant.models.refresh()  # a session that expires takes its models along
