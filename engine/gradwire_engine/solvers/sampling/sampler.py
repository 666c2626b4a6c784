"""The solver of a `sample` job. It runs the chains in rounds, between which it reports progress and can be saved."""

import contextvars
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from gradwire_engine.core.context import ignore_cancellation, safepoint
from gradwire_engine.core.errors import LimitError, format_bytes
from gradwire_engine.core.memory import MemoryReservation, allocate, check_bytes
from gradwire_engine.model.model import Model
from gradwire_engine.runtime.nuts import STATISTICS
from gradwire_engine.solvers.base import Draws, Outcome, Progress, SaveIfDue, Solver, SolverState, WriteLockFactory
from gradwire_engine.solvers.sample import Sample, SampleResult
from gradwire_engine.solvers.sampling import diagnostics
from gradwire_engine.solvers.sampling.chains import Chain, Stretch, advance, chain_bytes, start_chain
from gradwire_engine.solvers.sampling.target import Density, Target
from gradwire_engine.solvers.search.schemas import label_element
from gradwire_engine.solvers.search.variables import Variables, read_start

_LOCAL_ROUND_SECONDS, _REMOTE_ROUND_SECONDS = 0.25, 2.0
_MAX_DRAW_BYTES = 2 << 30
_STATISTIC_TYPES = {"diverging": bool, "tree_depth": np.int32, "n_steps": np.int32}


class Sampler(Solver):
    def __init__(self, model: Model, settings: Sample, state: SolverState | None = None) -> None:
        self._settings, self._backend = settings, model.backend
        feed = model.feed(settings, is_change=True)
        variables = Variables(read_start(model, feed, settings.wrt, [settings.log_density]), settings.bounds)
        self.target = target = Target(model, feed, settings.log_density, variables)
        self.label: Callable[[str, tuple[int, ...]], str] = label_element
        """Names an element in warnings."""
        self._outputs = [name for name in dict.fromkeys(settings.outputs) if name not in variables.names]
        density, chains, count = Density(target), settings.chains, settings.draws

        size = chains * count * (target.bytes_per_draw(self._outputs) + 8 * len(STATISTICS))
        if size > _MAX_DRAW_BYTES:
            raise LimitError(f"the draws need {format_bytes(size)}, and the limit is {format_bytes(_MAX_DRAW_BYTES)}")
        check_bytes(size, "keeping the draws")
        model.check_growth(size)
        check_bytes(chain_bytes(target.size, settings), f"a chain with a {settings.mass} mass matrix")
        summary_bytes = 2 * size + chains * count * diagnostics.WORKING_BYTES_PER_DRAW
        check_bytes(summary_bytes, "summarising the draws")
        self._reservation = MemoryReservation(chains * chain_bytes(target.size, settings) + summary_bytes)
        self._positions = allocate([chains, count, target.size], "float64")
        self._statistics = allocate([chains, count, len(STATISTICS)], "float64")
        self.seed, *keys = (np.random.SeedSequence(feed.key).generate_state(chains + 1, np.uint64) >> 1).tolist()
        if state:
            self._chains = [Chain(**fields) for fields in state["chains"]]
            for number, parts in enumerate(zip(state["positions"], state["statistics"], strict=True)):
                self._keep(number, Stretch(self._chains[number], *parts))
        else:
            target.check_start(density)
            self._chains = [start_chain(density, target.start(), key, settings) for key in keys]

    def run(self, write_lock: WriteLockFactory, save_if_due: SaveIfDue) -> Outcome[SampleResult]:
        total, executor, handle = self._settings.warmup + self._settings.draws, self._backend.executor, None
        while unfinished := [k for k, chain in enumerate(self._chains) if chain.iteration < total]:
            safepoint()
            chains = [self._chains[k] for k in unfinished]
            # A short job ends in its first round, before a cluster's workers could have compiled it.
            if executor and executor.size > 1 and chains[0].iteration:
                handle = handle or executor.put(replace(self.target, model=self.target.model.without_optimizer()))
                stretches = executor.map(advance, handle, (self._settings, _REMOTE_ROUND_SECONDS), chains)
            else:
                stretches = self._advance_on_threads(chains)
            for number, stretch in zip(unfinished, stretches, strict=True):
                self._keep(number, stretch)
            save_if_due()
        return self._report(self._settings.draws)

    def outcome_when_cancelled(self) -> Outcome[SampleResult] | None:
        count = min(map(self._kept, self._chains))
        with ignore_cancellation():
            return self._report(count) if count else None

    def progress(self) -> Progress:
        total = self._settings.chains * (self._settings.warmup + self._settings.draws)
        return Progress(steps=sum(chain.iteration for chain in self._chains), total=total)

    def state(self) -> SolverState:
        counts = list(map(self._kept, self._chains))
        return {
            "chains": list(map(vars, self._chains)),
            "positions": [x[:count] for x, count in zip(self._positions, counts, strict=True)],
            "statistics": [x[:count] for x, count in zip(self._statistics, counts, strict=True)],
        }

    def _advance_on_threads(self, chains: Sequence[Chain]) -> Iterator[Stretch]:
        pool, context, common = self._backend.pool, contextvars.copy_context(), (self._settings, _LOCAL_ROUND_SECONDS)
        # With more threads than cores, the chains share the cores evenly, and none is left to run alone at the end.
        with ThreadPoolExecutor(2 * pool.size if pool else 1, "gradwire-chain") as threads:
            yield from threads.map(lambda chain: context.copy().run(advance, self.target, common, chain), chains)

    def _kept(self, chain: Chain) -> int:
        return max(chain.iteration - self._settings.warmup, 0)

    def _keep(self, number: int, stretch: Stretch) -> None:
        rows = slice(self._kept(stretch.chain) - len(stretch.positions), self._kept(stretch.chain))
        self._positions[number, rows], self._statistics[number, rows] = stretch.positions, stretch.statistics
        self._chains[number] = stretch.chain

    def _report(self, count: int) -> Outcome[SampleResult]:
        """Summarise the first `count` draws of each chain."""
        settings, chains = self._settings, self._settings.chains
        values = self.target.parameters_at(self._positions[:, :count].reshape(chains * count, -1))
        values |= self.target.compute(self._outputs, values, self.seed)
        draws = {name: x.reshape(chains, count, *x.shape[1:]) for name, x in values.items()}
        statistics = {
            name: self._statistics[:, :count, k].astype(_STATISTIC_TYPES.get(name, float))
            for k, name in enumerate(STATISTICS)
        }
        summary = diagnostics.summarize(draws)
        warnings = list(diagnostics.find_warnings(summary, statistics, settings, self.target.resolution(), self.label))
        if count < settings.draws:
            warnings.append(f"it was cancelled after {count:,} of {settings.draws:,} draws")
        result = SampleResult(
            summary=summary,
            chains=chains,
            draws_per_chain=count,
            converged=not warnings,
            divergences=int(statistics["diverging"].sum()),
            saturated=diagnostics.count_saturated(statistics, settings),
            warnings=warnings,
        )
        return Outcome(result, draws=Draws(draws=draws, statistics=statistics))
