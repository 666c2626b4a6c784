"""All of a server's sessions, and the calls that need none."""

import heapq

from gradwire_engine.core.errors import GraphError, quote
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.model import Model
from gradwire_engine.runtime.team import Team
from gradwire_server.protocol import messages as m
from gradwire_server.protocol.problems import ConflictError, NotFoundError
from gradwire_server.sessions.recent import new_id
from gradwire_server.sessions.session import Session


class Service:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._sessions: dict[str, Session] = {}

    def evaluate(self, request: m.EvaluateRequest) -> m.EvaluateReply:
        model = Model(Graph(request.nodes, request.dtype), request.seed or 0, self._team)
        context = model.context(request.inputs, bool(request.training), request.seed)
        if request.of is not None:
            answer = model.backward(request.of, request.wrt, request.cotangent, request.outputs, context)
            return m.EvaluateReply(values=answer["values"], gradients=answer["gradients"])
        if not request.outputs or request.wrt is not None or request.cotangent is not None:
            raise GraphError("give 'of', the node to differentiate, or only 'outputs', the nodes to compute")
        return m.EvaluateReply(values=model.forward(request.outputs, context)["values"])

    def create(self, request: m.NewSession) -> Session:
        session = Session(request.id or new_id(), Model(Graph(request.nodes, request.dtype), request.seed, self._team))
        if self._sessions.setdefault(session.id, session) is not session:
            raise ConflictError(f"there is a session {quote(session.id)} already", code="session_exists")
        return session

    def __getitem__(self, session_id: str) -> Session:
        try:
            return self._sessions[session_id]
        except KeyError:
            raise NotFoundError(f"there is no session {quote(session_id)}", code="unknown_session") from None

    def page(self, after: str, limit: int) -> m.SessionPage:
        """Sessions in the order of their ids."""
        sessions = self._sessions.copy()
        ids = heapq.nsmallest(limit + 1, (key for key in sessions if key > after))
        following = ids[limit - 1] if len(ids) > limit else None
        return m.SessionPage(sessions=[sessions[key].summary() for key in ids[:limit]], next=following)

    def delete(self, session: Session) -> None:
        self._sessions.pop(session.id, None)
        session.close()

    def close(self) -> None:
        for session in list(self._sessions.values()):
            self.delete(session)
