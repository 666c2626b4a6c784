"""What a session holds in memory while it is loaded.

Besides the model, that is a few documents: named MessagePack values, which are stored next to the model's arrays.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gradwire_engine.core.errors import quote
from gradwire_engine.core.memory import allocate
from gradwire_engine.model.model import Model
from gradwire_engine.solvers.base import Draws, SolverState
from gradwire_server.protocol.codecs import Bytes, decode_arrays, encode_msgpack, encode_msgpack_chunks
from gradwire_server.protocol.messages import JobInfo, JobRequest
from gradwire_server.protocol.problems import NotFoundError
from gradwire_server.sessions.preconditions import ENTRY_PREFIX, IdempotencyCache

MAX_ENDED_JOBS = 32
MAX_ENDED_JOB_BYTES = 8 << 20

_ENDED_JOB, _RUNNING_JOB, _DRAWS = "gradwire/job/", "gradwire/running/", "gradwire/draws/"
_REQUEST, _INFO, _SOLVER_STATE = (_RUNNING_JOB + name for name in ("request", "info", "bookmark"))
DOCUMENT_PREFIXES = (ENTRY_PREFIX, _ENDED_JOB, _RUNNING_JOB, _DRAWS)


class UnfinishedJob(NamedTuple):
    info: JobInfo
    request: object
    """Not yet validated, so that a request which this release rejects fails the job and not the session."""
    solver_state: SolverState | None
    """None if the job has not saved any progress."""


class SessionState:
    def __init__(self, model: Model, stored: Mapping[str, Bytes] = {}) -> None:
        self.model = model
        self.idempotency = IdempotencyCache(_select(stored, ENTRY_PREFIX).values())
        self.unsaved: dict[str, Bytes | None] = {}
        """The documents that the next save must write. None deletes one."""
        self._running_job = _select(stored, _RUNNING_JOB)
        ended = _select(stored, _ENDED_JOB).items()
        self._ended_jobs = dict(sorted(ended, key=lambda item: decode_arrays(item[1])["version"]))
        self._draws = _select(stored, _DRAWS)
        model.attached_bytes = sum(map(len, self._draws.values()))

    def documents(self) -> dict[str, Bytes]:
        """Return every document, saved or not."""
        return {**self.idempotency.documents(), **self._running_job, **self._ended_jobs, **self._draws}

    def unfinished_job(self) -> UnfinishedJob | None:
        """Return the job that was running when this state was saved."""
        if not self._running_job:
            return None
        fields = {name: decode_arrays(document) for name, document in self._running_job.items()}
        return UnfinishedJob(JobInfo.read(fields[_INFO]), fields[_REQUEST], fields.get(_SOLVER_STATE))

    def ended_job(self, job_id: str) -> JobInfo:
        if (document := self._ended_jobs.get(_ENDED_JOB + job_id)) is None:
            kept = f"a session keeps its latest {MAX_ENDED_JOBS}, or fewer if their results are large"
            raise NotFoundError(f"there is no job {quote(job_id)}; {kept}", code="unknown_job")
        return JobInfo.read(decode_arrays(document))

    def ended_jobs(self) -> list[JobInfo]:
        """Return the ended jobs that are still kept, the latest first."""
        return [JobInfo.read(decode_arrays(document)) for document in reversed(self._ended_jobs.values())]

    def draws(self, job_id: str) -> Draws:
        if (document := self._draws.get(_DRAWS + job_id)) is None:
            reason = "only a sample job that has passed its warm-up has any, until they are deleted"
            raise NotFoundError(f"job {quote(job_id)} has no draws; {reason}", code="no_draws")
        return Draws.read(decode_arrays(document))

    def delete_draws(self, job_id: str) -> None:
        self.ended_job(job_id)
        if (document := self._draws.pop(_DRAWS + job_id, None)) is not None:
            self.model.attached_bytes -= len(document)
            self.unsaved[_DRAWS + job_id] = None

    def record_job_start(self, info: JobInfo, request: JobRequest) -> None:
        self._update_running_job({_REQUEST: request, _INFO: info})

    def record_job_progress(self, info: JobInfo, solver_state: SolverState) -> None:
        self._update_running_job({_INFO: info, _SOLVER_STATE: solver_state})

    def record_job_end(self, info: JobInfo, draws: Draws | None = None) -> None:
        if draws:
            # The document is held as an array, so that it counts against the server's memory too.
            chunks = [np.frombuffer(chunk, np.uint8) for chunk in encode_msgpack_chunks(draws)]
            document = np.concatenate(chunks, out=allocate([sum(map(len, chunks))], "uint8")).data
            self._draws[_DRAWS + info.id] = self.unsaved[_DRAWS + info.id] = document
            self.model.attached_bytes += len(document)
        self._running_job = {}
        self.unsaved |= dict.fromkeys((_REQUEST, _INFO, _SOLVER_STATE))
        ended = self._ended_jobs
        ended[_ENDED_JOB + info.id] = self.unsaved[_ENDED_JOB + info.id] = encode_msgpack(info)
        while len(ended) > MAX_ENDED_JOBS or (len(ended) > 1 and sum(map(len, ended.values())) > MAX_ENDED_JOB_BYTES):
            oldest = next(iter(ended))
            self.delete_draws(oldest.removeprefix(_ENDED_JOB))
            del ended[oldest]
            self.unsaved[oldest] = None

    def _update_running_job(self, values: Mapping[str, object]) -> None:
        documents = {name: encode_msgpack(value) for name, value in values.items()}
        self._running_job |= documents
        self.unsaved |= documents


def _select(documents: Mapping[str, Bytes], prefix: str) -> dict[str, Bytes]:
    return {name: document for name, document in documents.items() if name.startswith(prefix)}
