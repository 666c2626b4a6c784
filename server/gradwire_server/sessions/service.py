"""All of a server's sessions, and the calls that need none."""

import heapq

from gradwire_engine.core.errors import GraphError, quote
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.model import Model
from gradwire_engine.runtime.team import Team
from gradwire_server.protocol import messages as m
from gradwire_server.protocol.problems import ConflictError, NotFoundError
from gradwire_server.sessions import reads
from gradwire_server.sessions.recent import new_id
from gradwire_server.sessions.session import Session


class Service:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._sessions: dict[str, Session] = {}

    def evaluate(self, request: m.EvaluateRequest) -> m.EvaluateReply:
        fields = {key: value for key, value in request if key in request.model_fields_set and value is not None}
        fields = {key: value for key, value in fields.items() if key not in ("nodes", "dtype", "derivative")}
        if not (
            request.derivative
            or request.of
            or (request.outputs and fields.keys() <= m.ValuesRequest.model_fields.keys())
        ):
            raise GraphError("give 'of', the node to differentiate, or only 'outputs', the nodes to compute")
        kind, call = reads.BY_NAME[request.derivative or ("backward" if request.of else "forward")]
        checked = kind.read(fields)
        reply = call(Model(Graph(request.nodes, request.dtype), request.seed or 0, self._team), checked)
        return m.EvaluateReply.model_construct(reply)  # type: ignore[arg-type]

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
