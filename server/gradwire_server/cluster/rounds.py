"""What a host does of its own accord, round after round."""

import itertools
import time
from contextlib import suppress

from gradwire_engine.core.allowance import Allowance
from gradwire_engine.core.errors import BusyError, GradwireError
from gradwire_server.cluster.hosts import IDLE_SECONDS, Hosts
from gradwire_server.cluster.placing import REGISTRY, is_dedicated
from gradwire_server.cluster.tenant import SpreadTenant
from gradwire_server.logs import logger
from gradwire_server.protocol.problems import UnknownSessionError
from gradwire_server.sessions.keeper import Keeper
from gradwire_server.sessions.service import Service
from gradwire_server.store.schema import sessions

_ROUND_SECONDS = 1
_LOADING_SECONDS = 120
_ROUNDS_A_SURVEY = 10


def make_rounds(host: str, hosts: Hosts, service: Service) -> bool:
    """Until the service is drained; or, which gives true, until this host is no longer needed."""
    idle_rounds = 0
    for count in itertools.count():
        if service.is_draining.wait(_ROUND_SECONDS):
            break
        try:
            with Allowance(service.settings.limits):
                _pass_on(host, hosts, service)
                if count % _ROUNDS_A_SURVEY == 0:
                    _survey(host, hosts, service)
        except Exception:
            logger.exception("a host's round met a fault")
        idle_rounds = 0 if any(_is_needed(session.keeper) for _, session in service.sessions()) else idle_rounds + 1
        if not hosts.placing.is_permanent(host) and idle_rounds * _ROUND_SECONDS > IDLE_SECONDS:
            return True
    return False


def _is_needed(keeper: Keeper) -> bool:
    is_wanted = time.monotonic() - keeper.used < _LOADING_SECONDS
    return keeper.is_in_memory or is_wanted or bool(keeper.listing.ttl or keeper.listing.job)


def _pass_on(host: str, hosts: Hosts, service: Service) -> None:
    """The sessions that belong elsewhere, the largest first."""
    by_size = sorted(((s.keeper.size, tenant, s) for tenant, s in service.sessions()), key=lambda entry: -entry[0])
    held = sum(size for size, _, _ in by_size)
    for size, tenant, session in by_size:
        assert isinstance(tenant, SpreadTenant)
        if not session.keeper.is_durable:
            continue
        if (owner := hosts.placing.owner_for(tenant.name, session.id, size, host, held - size)) != host:
            logger.info("a session moves", extra={"session": session.id, "host": owner})
            with suppress(UnknownSessionError, BusyError):
                tenant.hand_over(session, owner)
            if is_dedicated(owner):
                return  # by the next round, Ray has taken its memory off what is free


def _survey(host: str, hosts: Hosts, service: Service) -> None:
    """A job or a time to live must run though no call comes, and though a host or word of a move was lost."""
    assert service.store is not None
    is_working = sessions.c.job.is_not(None) | sessions.c.ttl.is_not(None), sessions.c.tenant.in_(service.tenants)
    working = service.store.listings(*is_working, *([] if host == REGISTRY else [sessions.c.owner == host]))
    if host == REGISTRY:
        for owner in {listing.owner for listing in working if listing.owner}:
            hosts.forget(owner)
            hosts[owner]
        for tenant in service.tenants.values():
            tenant.models.refresh()  # a session that expires takes its models along
    for listing in (listing for listing in working if listing.owner == host):
        tenant = service.tenants[listing.tenant]
        assert isinstance(tenant, SpreadTenant)
        with suppress(GradwireError):  # a damaged one must not hold up the others
            tenant.claim(listing.id)
