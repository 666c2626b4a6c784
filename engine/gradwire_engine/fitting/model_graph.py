"""Writes a model as an ordinary graph, with an input for each column."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GradwireError, quote, suggestion
from gradwire_engine.core.memory import check_bytes
from gradwire_engine.core.operation import RecordedCall
from gradwire_engine.core.sizes import format_shape, shape_error
from gradwire_engine.core.tensor import toposort
from gradwire_engine.fitting.densities import DENSITIES, Density
from gradwire_engine.fitting.roles import SIGMA, Roles
from gradwire_engine.fitting.schemas import Method
from gradwire_engine.fitting.statements import Expression, Relation
from gradwire_engine.formulas.tokens import FormulaSyntaxError
from gradwire_engine.graph.graph import Graph

RESIDUALS = "fit.residuals"
"""What least squares makes small. For a likelihood, these only guide the search for a start."""
LOG_LIKELIHOOD, LOSS, DERIVED = "fit.log_likelihood", "fit.loss", "fit.derived"
LOG_POSTERIOR = "fit.log_posterior"
SCATTER = "fit.scatter"
"""The parameter for the residuals' standard deviation, where a likelihood has statements without a distribution."""

_SOLUTIONS, _PATH, _TIMES, _OWN_TIMES = "fit.solutions", "fit.path", "fit.times", "fit.own_times"
_SOLUTION, _SLOT = "fit.solution", "fit.slot"
_ALONG_ROWS = {
    "cumulative_sum",
    "cumulative_prod",
    "convolve",
    "roll",
    "flip",
    "sort",
    "argsort",
    "interp",
    "searchsorted",
}
_ALONG_ROWS |= {"softmax", "log_softmax", "normalize", "layer_norm", "rms_norm"}
"""The ops that mix rows and still give a value for each."""
_ATOL_SHARE = 1e-10
_ROUGH_ODE = {"rtol": 1e-5, "max_steps": 2000}

Node = dict[str, Any]


class Columns(NamedTuple):
    """The data, by the model's names. An array is one number, or has a first axis of rows."""

    numbers: Mapping[str, Array]
    codes: Mapping[str, Array]
    """For each column of labels, each row's index among them."""
    labels: Mapping[str, Sequence[str]]

    @property
    def rows(self) -> int:
        return max((len(x) for x in (*self.numbers.values(), *self.codes.values()) if x.ndim), default=1)

    def take(self, rows: Array) -> "Columns":
        numbers = {name: x[rows] if x.ndim else x for name, x in self.numbers.items()}
        return Columns(numbers, {name: x[rows] for name, x in self.codes.items()}, self.labels)


class Term(NamedTuple):
    """The nodes of one statement with `~`."""

    left: str
    centre: str
    density: Density | None
    arguments: Mapping[str, str]


def rate_node(state: str) -> str:
    return f"fit.{state}_rate"


def initial_node(state: str) -> str:
    return f"fit.{state}_initial"


def pooled_node(parameter: str) -> str:
    return f"fit.{parameter}_pooled"


def _code_node(column: str) -> str:
    return f"fit.{column}_code"


class ModelGraph:
    """The nodes for a model. Columns, parameters, definitions and states keep their own names."""

    def __init__(
        self,
        roles: Roles,
        columns: Columns,
        find_code: Callable[[Sequence[str], str], int | None],
        *,
        is_posterior: bool = False,
    ) -> None:
        """`find_code` gives the index of a label in the text among a column's labels."""
        self.roles, self.columns, self._find_code = roles, columns, find_code
        self.is_posterior = is_posterior
        self._sources: dict[str, tuple[Expression, list[str]]] = {}
        """For each node that is a formula from the text, that formula and the words that it became."""
        self.has_sigma = SIGMA in columns.numbers or roles.sigma is not None
        self.is_absolute = self.has_sigma if roles.settings.absolute_sigma is None else roles.settings.absolute_sigma
        has_density = any(relation.density for relation in roles.observations)
        self.is_likelihood = is_posterior or has_density or bool(roles.priors) or roles.has_fitted_sigma
        has_plain = not all(relation.density for relation in roles.observations)
        self.has_scatter = self.is_likelihood and has_plain and not (self.is_absolute or roles.has_fitted_sigma)

        self._nodes = [self._formula(name, x) for name, x in roles.formulas.items()]
        self._nodes += [self._formula(SIGMA, roles.sigma)] if roles.sigma else []
        self.observations = [self._add_term(f"fit.term{k}", x) for k, x in enumerate(roles.observations)]
        self.priors = [self._add_term(f"fit.prior{k}", x) for k, x in enumerate(roles.priors)]
        self._add_totals()

    @property
    def method(self) -> Method:
        if self.priors:
            return "maximum a posteriori"
        return "maximum likelihood" if self.is_likelihood else "least squares"

    def build(self, parameters: Mapping[str, Array], *, pooled: Collection[str] = (), is_rough: bool = False) -> Graph:
        """Return the graph with these values. All elements of a `pooled` parameter follow one number."""
        nodes = [*self._nodes, *self._equation_nodes(is_rough)]
        for name, x in self.inputs(self.columns).items():
            own_size = "solutions" if name == _TIMES or name.endswith("_by_solution") else "rows"
            shape = [own_size, *(["slots"] if name == _TIMES else x.shape[1:])] if x.ndim else []
            nodes.append({"name": name, "op": "input", "shape": shape, "dtype": x.dtype.name, "value": x})
        for name, x in parameters.items():
            if name in pooled:
                nodes.append({"name": name, "op": "broadcast_to", "inputs": [pooled_node(name)], "shape": x.shape})
                name, x = pooled_node(name), np.asarray(x.mean())
            nodes.append({"name": name, "op": "parameter", "value": x})
        graph = Graph(nodes)
        for term, relation in zip(self.observations, self.roles.observations, strict=True):
            _check_shapes(graph, term, relation)
        return graph

    def on_rows(self, rows: Array) -> "ModelGraph":
        return ModelGraph(self.roles, self.columns.take(rows), self._find_code, is_posterior=self.is_posterior)

    def has_independent_rows(self, graph: Graph) -> bool:
        """Return whether each row's fitted value depends on no other row, as it does through `mean(x)`."""
        for node in toposort([graph[RESIDUALS]]):
            if isinstance(node.op, RecordedCall) and any("rows" in x.shape for x in node.inputs):
                is_joining = node.op.node_name == RESIDUALS
                if node.op.operation.name in _ALONG_ROWS or not (is_joining or "rows" in node.outputs[0].shape):
                    return False
        return True

    def doubts(self, graph: Graph, *, is_predicting: bool) -> Iterator[str]:
        """Yield a warning for each way in which the model may not treat the rows as its user meant."""
        if is_predicting and not self.has_independent_rows(graph):
            yield "the model combines rows, as mean(x) does, and the prediction combines the new rows in their place"
        if titles := self._inputs_that_split_one_series():
            yield (
                f"the rows seem to be one time series, but each value of {', '.join(map(quote, titles))} has its own "
                "solution from the initial values; write an input that changes as a formula of the time"
            )

    def inputs(self, columns: Columns) -> dict[str, Array]:
        """Return the value of each input for these rows."""
        arrays = {**columns.numbers, **{_code_node(name): x for name, x in columns.codes.items()}}
        if self.roles.time is None:
            return arrays
        # Each solution gets a row of times, which is padded with its first.
        shared = {name: arrays[name] for name in self._solution_inputs()}
        keys = np.column_stack([np.zeros(columns.rows), *(x.reshape(len(x), -1) for x in shared.values())])
        _, firsts, solution = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        solution, time = solution.ravel(), np.broadcast_to(arrays[self.roles.time], columns.rows)
        order = np.argsort(solution, kind="stable")
        slot = np.empty_like(solution)
        slot[order] = np.arange(len(order)) - np.searchsorted(solution[order], solution[order])
        check_bytes(8 * len(firsts) * (int(slot.max()) + 1), "the table of the solutions' times")
        times = np.repeat(time[firsts, None], slot.max() + 1, axis=1)
        times[solution, slot] = time
        by_solution = {f"{name}_by_solution": x[firsts] for name, x in shared.items()}
        return arrays | by_solution | {_TIMES: times, _SOLUTION: solution, _SLOT: slot}

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Make the errors of the graph's nodes point into the model's text."""
        try:
            yield
        except GradwireError as error:
            if error.node in self._sources:
                expression, words = self._sources[error.node]
                error.detail = expression.locate(error, words).detail
            elif error.node and error.node.startswith("fit."):
                subject = "the differential equations" if error.node in (_PATH, _SOLUTIONS) else "the model"
                error.detail = error.detail.replace(f"node {quote(error.node)}", subject)
            if isinstance(error, FormulaSyntaxError) or (error.node or "").startswith("fit."):
                error.node = None
            raise

    def _formula(self, name: str, expression: Expression) -> Node:
        """Return the node for a formula of the text, in which labels have become their codes."""
        words = expression.texts
        columns = {k: words[position] for position, k in expression.compared_labels()}
        for parameter, positions in expression.indexed("string"):
            columns.update(zip(positions, self.roles.groups.get(parameter, ()), strict=False))
        for k, column in columns.items():
            label, labels = words[k][1:-1], self.columns.labels[column]
            if (code := self._find_code(labels, label)) is None:
                raise expression.error(f"no row has the label {quote(label)}{suggestion(label, labels)}", k)
            words[k] = str(code)
        for k, column in self.roles.label_positions(expression).items():
            words[k] = _code_node(column)
        self._sources[name] = expression, words
        return {"name": name, "expr": " ".join(words)}

    def _add_term(self, prefix: str, relation: Relation) -> Term:
        left, density = relation.left, relation.density
        arguments = {name: f"{prefix}_{name}" for name in relation.arguments}
        self._nodes.append(self._formula(f"{prefix}_left", left))
        self._nodes += [self._formula(arguments[name], x) for name, x in relation.arguments.items()]
        self._add(f"{prefix}_centre", "1.0 * " + (density.centre if density else "{model}").format_map(arguments))
        if density is None and self.is_likelihood:
            factors = [SIGMA] * self.has_sigma + [SCATTER] * self.has_scatter
            self._add(f"{prefix}_scale", " * ".join(["1.0", *factors]))
            density, arguments = DENSITIES["normal"], {"loc": arguments["model"], "scale": f"{prefix}_scale"}
        return Term(f"{prefix}_left", f"{prefix}_centre", density, arguments)

    def _add_totals(self) -> None:
        def join(formulas: Sequence[str]) -> str:
            return f"concat({', '.join(f'reshape({x}, shape=[-1])' for x in formulas)})"

        def log_density(terms: Sequence[Term]) -> str:
            calls = (f"sum({t.density.op}({', '.join([t.left, *t.arguments.values()])}))" for t in terms if t.density)
            return " + ".join(calls) or "0"

        weight = f" / {SIGMA}" if self.has_sigma and not self.roles.has_fitted_sigma else ""
        misfits = [f"({term.centre} - {term.left}){weight}" for term in self.observations]
        self._add(RESIDUALS, join(misfits) if len(misfits) > 1 else misfits[0])
        if self.is_likelihood:
            self._add(LOG_LIKELIHOOD, log_density(self.observations))
            self._add(LOSS, f"-({LOG_LIKELIHOOD} + {log_density(self.priors)})")
        if self.is_posterior:
            # The scatter has Jeffreys's prior, under which a linear model's intervals are those of a fit.
            self._add(LOG_POSTERIOR, f"-{LOSS}" + f" - log({SCATTER})" * self.has_scatter)
        if derived := self.roles.derived:
            self._add(DERIVED, join([f"1.0 * {name}" for name in derived]))

    def _add(self, name: str, formula: str) -> None:
        self._nodes.append({"name": name, "expr": formula})

    # Differential equations

    def _inputs_that_split_one_series(self) -> list[str]:
        """Return the headers of the equations' inputs that change from row to row while the time only rises."""
        roles, numbers = self.roles, self.columns.numbers
        if roles.time is None or not numbers[roles.time].ndim or not (np.diff(numbers[roles.time]) > 0).all():
            return []
        return [roles.titles[name] for name in self._solution_inputs() if name in numbers and np.ptp(numbers[name])]

    def _solution_inputs(self) -> list[str]:
        """Return the inputs, other than the time, that the equations use and that differ by row."""
        roles = self.roles
        equations = [*roles.text.rates.values(), *roles.text.initial_values.values()]
        formulas = [*equations, *(roles.formulas[name] for name in roles.reach(*equations) if name in roles.formulas)]
        words = {word for x in formulas for word in self._formula("", x)["expr"].split()}
        numbers = [name for name, x in self.columns.numbers.items() if x.ndim and name != roles.time]
        return [name for name in (*numbers, *map(_code_node, self.columns.codes)) if name in words]

    def _equation_nodes(self, is_rough: bool) -> list[Node]:
        """Return a loop over the solutions, in whose bodies the model's names are defined anew."""
        roles, text = self.roles, self.roles.text
        if not text.rates:
            return []

        def with_definitions(formulas: Mapping[str, Expression], node_of: Callable[[str], str]) -> list[Node]:
            used = roles.reach(*formulas.values(), through_states=False)
            definitions = [self._formula(name, roles.formulas[name]) for name in used if name in roles.formulas]
            return [*definitions, *(self._formula(node_of(state), x) for state, x in formulas.items())]

        path = {
            "name": _PATH,
            "op": "odeint",
            "time": roles.time,
            "times": _OWN_TIMES,
            "start": text.start_time,
            "state": {state: initial_node(state) for state in text.rates},
            "rates": {state: rate_node(state) for state in text.rates},
            "body": with_definitions(text.rates, rate_node),
            "atol": self._smallest_scale() * _ATOL_SHARE,
            **(_ROUGH_ODE if is_rough else {}),
        }
        loop = {
            "name": _SOLUTIONS,
            "op": "scan",
            "each": {_OWN_TIMES: _TIMES, **{name: f"{name}_by_solution" for name in self._solution_inputs()}},
            "body": [*with_definitions(text.initial_values, initial_node), path],
            "collect": [f"{_PATH}.{state}" for state in text.rates],
        }
        states = [{"name": s, "expr": f"{_SOLUTIONS}.{_PATH}.{s}[{_SOLUTION}, {_SLOT}]"} for s in text.rates]
        # No program uses the rates and the initial values by row. The search for a start reads their formulas.
        by_row = [self._formula(rate_node(state), x) for state, x in text.rates.items()]
        by_row += [self._formula(initial_node(state), x) for state, x in text.initial_values.items()]
        return [loop, *states, *by_row]

    def _smallest_scale(self) -> float:
        """Return a power of 1,000, at most 1, that is no larger than the responses or the initial values."""
        roles = self.roles
        formulas = [*(relation.left for relation in roles.observations), *roles.text.initial_values.values()]
        sizes = [float(abs(self.columns.numbers.get(name, np.ones(1))).max()) for name in roles.columns_of(*formulas)]
        sizes += [float(token.text) for x in formulas for token in x.tokens if token.kind == "number"]
        return float(1000.0 ** math.floor(math.log(min([1, *filter(None, sizes)]), 1000)))


def _check_shapes(graph: Graph, term: Term, relation: Relation) -> None:
    """Reject shapes such as [n, 1] and [n], which would broadcast into a fit of every pair of rows."""
    model, response = graph[term.centre].shape, graph[term.left].shape
    axes = zip(reversed(model), reversed(response), strict=False)
    is_crossed = "rows" in model and "rows" in response and not any(a == b == "rows" for a, b in axes)
    if len(model) > len(response) > 0 or is_crossed or model.count("rows") > 1:
        shapes = f"the model has shape {format_shape(model)} and the response {format_shape(response)}"
        raise shape_error(relation.left.error(f"{shapes}; give each column one axis").detail)
