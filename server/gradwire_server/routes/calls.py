"""Calls that compute."""

from gradwire_server.protocol import messages as m
from gradwire_server.routes.table import SESSION, endpoint
from gradwire_server.sessions.service import Service
from gradwire_server.sessions.session import Session


@endpoint("POST", "/v1/evaluate")
def evaluate(service: Service, body: m.EvaluateRequest) -> m.EvaluateReply:
    """Compute values, and with `of` gradients, on a graph that comes with the call. Nothing is kept."""
    return service.evaluate(body)


@endpoint("POST", f"{SESSION}/forward")
def forward(session: Session, body: m.ForwardRequest) -> m.ForwardReply:
    """Compute nodes' values."""
    return session.forward(body)


@endpoint("POST", f"{SESSION}/backward")
def backward(session: Session, body: m.BackwardRequest) -> m.BackwardReply:
    """Compute a node's value and its gradients."""
    return session.backward(body)


@endpoint("POST", f"{SESSION}/step")
def step(session: Session, body: m.StepRequest) -> m.StepReply:
    """Take one step of the optimizer. If the loss or a gradient is not finite, nothing changes."""
    return session.step(body)
