"""Decides what each name in a model stands for, once the data's columns are known, and checks the model as a whole."""

import graphlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress

from gradwire_engine.core.context import safepoint
from gradwire_engine.core.errors import GraphError, quote, suggestion, unknown_name_error
from gradwire_engine.fitting.schemas import FitSettings
from gradwire_engine.fitting.statements import Expression, ModelText, Relation
from gradwire_engine.formulas.parser import NAMED_LITERALS

SIGMA = "fit.sigma"
"""The name of the uncertainties, whether they are a column or a formula."""
BACKTICK_HINT = "a header that is a number goes in backticks"

TIME_NAMES = ("time", "t")


class ColumnQuery:
    """The headers that a fit looks for. Any name that has no start may be a column."""

    def __init__(self, settings: FitSettings) -> None:
        self.settings, self.text = settings, ModelText(settings.formula)
        text, fixed = self.text, settings.fixed
        self.given = {*settings.start, *settings.starts, *(fixed if isinstance(fixed, Mapping) else ())}
        """The names that the caller has declared to be parameters."""
        self.sigma = text.read_expression(settings.sigma, "sigma") if isinstance(settings.sigma, str) else None
        self.time = None if settings.time is None else text.name_for(settings.time.strip("`"))
        names = [name for expression in text.expressions for name in expression.names()]
        with suppress(GraphError):  # Text that is no formula may still be a header.
            names += self.sigma.names() if self.sigma else ()
        names += [self.time] if self.time else TIME_NAMES if text.rates else ()
        taken = {*self.given, *text.definitions, *text.rates}
        self.headers = {name: text.headers.get(name, name) for name in names if name not in taken}
        """The header to look for, by name."""
        if self.sigma and settings.sigma not in text.definitions:
            self.headers[SIGMA] = str(settings.sigma)
        left_names = (name for relation in text.relations for name in relation.left.names())
        self.responses = [self.headers[name] for name in left_names if name in self.headers]
        if not self.headers.keys() - NAMED_LITERALS.keys():
            raise GraphError(f"the formula names no column; {BACKTICK_HINT}", code="unknown_column")

    @property
    def wanted(self) -> list[str]:
        return list(dict.fromkeys(self.headers.values()))


class Roles:
    """A model whose names are all columns, parameters, definitions or states."""

    def __init__(self, query: ColumnQuery, found: Mapping[str, str], all_headers: Collection[str]) -> None:
        """`found` has the data's own header for each of the query's names that has a column."""
        self.settings, self.text, self._all_headers = query.settings, query.text, all_headers
        text = self.text
        found = {name: header for name, header in found.items() if name not in NAMED_LITERALS or header == name}
        self.sigma = None if SIGMA in found else query.sigma
        self.formulas = dict(text.definitions)
        """The definitions, and any other name for the time."""
        self.time = self._choose_time(query, found) if text.rates else None
        self._expressions = [*text.expressions, *([self.sigma] if self.sigma else [])]
        self._names = {expression: expression.names() for expression in (*self._expressions, *self.formulas.values())}
        self._first_use = {name: x for x in reversed(self._expressions) for name in self._names[x]}
        self.titles = {name: found[name] for name in found if name in self._first_use or name in (SIGMA, self.time)}
        """The header of each column that the model uses."""
        known = {*self.titles, *self.formulas, *text.rates, *NAMED_LITERALS.keys() - query.given}
        used = dict.fromkeys(name for x in self._expressions for name in self._names[x])
        self.parameters = [name for name in (*self.settings.start, *used) if name in used and name not in known]
        self.parameters = list(dict.fromkeys(self.parameters))
        self.guessed = [name for name in self.parameters if name not in query.given]
        """The names that are parameters only because nothing else explains them."""
        self._check_given(query.given)
        self._check_definitions()

        self.groups = self._find_groups()
        """The columns by which each parameter is indexed."""
        self.observations: list[Relation] = []
        self.priors: list[Relation] = []
        for relation in text.relations:
            self._classify(relation)
        self._check_guesses()

        self.label_columns: set[str] = set()
        as_numbers = {SIGMA, self.time}
        for x in self._expressions:
            labelled = self.label_positions(x)
            self.label_columns.update(labelled.values())
            elsewhere = {word for k, word in enumerate(x.texts) if k not in labelled}
            as_numbers.update(set(self._names[x]) - (set(labelled.values()) - elsewhere))
        self.number_columns = as_numbers & self.titles.keys()

    def reach(self, *expressions: Expression, through_states: bool = True) -> list[str]:
        """Return every name that these formulas use, directly or through definitions and equations."""
        found: dict[str, None] = {}
        pending = list(expressions)
        while pending:
            for name in self._names[pending.pop()]:
                if name not in found:
                    found[name] = None
                    pending += [self.formulas[name]] if name in self.formulas else []
                    if name in self.text.rates and through_states:
                        pending += [*self.text.rates.values(), *self.text.initial_values.values()]
                        found[str(self.time)] = None
        return list(found)

    def columns_of(self, *expressions: Expression) -> list[str]:
        return [name for name in self.reach(*expressions) if name in self.titles]

    def label_positions(self, expression: Expression) -> dict[int, str]:
        """Return the tokens that stand for a column as labels, by their positions."""
        texts = expression.texts
        indices = (k for name, positions in expression.indexed() if name not in self.titles for k in positions)
        positions = (*indices, *(k for k, _ in expression.compared_labels()))
        return {k: texts[k] for k in positions if texts[k] in self.titles}

    def error_at(self, name: str, reason: str, code: str = "bad_formula") -> GraphError:
        return self._first_use[name].error_at(name, reason, code)

    def title(self, expression: Expression) -> str:
        """Return a formula as the user wrote it, or the data's own header if it is just a column."""
        return self.titles.get(" ".join(expression.texts)) or str(expression).replace("`", "")

    @property
    def derived(self) -> list[str]:
        return [name for name, x in self.text.definitions.items() if not self.columns_of(x)]

    @property
    def predictors(self) -> list[str]:
        return self.columns_of(*(x for relation in self.observations for x in relation.arguments.values()))

    @property
    def has_fitted_sigma(self) -> bool:
        return self.sigma is not None and not set(self.parameters).isdisjoint(self.reach(self.sigma))

    def reported_columns(self) -> dict[str, str]:
        """Return the header of each column, by the name that the user wrote for it."""
        return {"sigma" if name == SIGMA else self.text.headers.get(name, name): x for name, x in self.titles.items()}

    def warnings(self) -> Iterator[str]:
        used = self._fitted_names()
        for name in self.text.definitions:
            if name not in used and name not in self.derived:
                yield f"the definition of {quote(name)} is not used"
            elif name in self._all_headers and name in used:
                yield f"{quote(name)} is the definition, and not the column of that name"
        if "π" in self.guessed:
            yield "π was fitted as a parameter; for the constant, write pi"
        if not self.text.headers:  # The user may not know about backticks.
            numbers = {token.text for x in self.text.expressions for token in x.tokens if token.kind == "number"}
            for number in sorted(numbers.intersection(self._all_headers) - set(self.titles.values())):
                yield f"{number} was read as a number, not as the column; {BACKTICK_HINT}"

    def _fitted_names(self) -> set[str]:
        sides = (x for relation in self.text.relations for x in (relation.left, *relation.arguments.values()))
        return set(self.reach(*sides, *([self.sigma] if self.sigma else [])))

    def _not_a_column(self, name: str) -> GraphError:
        header = self.text.headers.get(name, name)
        hint = suggestion(header, filter(None, self._all_headers))
        return self.error_at(name, f"{quote(header)} is not a column{hint}", "unknown_column")

    def _choose_time(self, query: ColumnQuery, found: dict[str, str]) -> str:
        """Return the time's column. Both usual names for the time stand for it, unless they mean something else."""
        candidates = [name for name in ([query.time] if query.time else TIME_NAMES) if name in found]
        if not candidates:
            wanted = query.settings.time or "time"
            hint = suggestion(wanted, filter(None, self._all_headers))
            detail = f"differential equations need a column {quote(wanted)}, or another that the option time names"
            raise GraphError(detail + hint, code="unknown_column")
        in_rates = {name for x in self.text.rates.values() for name in x.names()}
        time = max(candidates, key=lambda name: (found[name] == name, found[name] == name and name in in_rates))
        for name in TIME_NAMES:
            if (
                name != time
                and found.get(name) != name
                and name not in {*query.given, *self.formulas, *self.text.rates}
            ):
                found.pop(name, None)
                self.formulas[name] = self.text.read_expression(time, "time")
        return time

    def _check_given(self, given: Iterable[str]) -> None:
        for name in given:
            if name not in self.parameters:
                fault = (
                    "the formula defines" if name in {*self.formulas, *self.text.rates} else "the formula does not use"
                )
                raise GraphError(
                    f"there is a value for {quote(name)}, which {fault}{suggestion(name, self.parameters)}"
                )
        for name in (*self.settings.fixed, *self.settings.bounds):
            if name not in self.parameters:
                raise unknown_name_error("parameter", name, self.parameters)
            if name in self.settings.fixed and name in self.guessed:
                raise GraphError(f"{quote(name)} is fixed, so it needs a value in start")

    def _check_definitions(self) -> None:
        try:
            graphlib.TopologicalSorter({name: self._names[x] for name, x in self.formulas.items()}).prepare()
        except graphlib.CycleError as error:
            circle = error.args[1]
            raise self.formulas[circle[0]].error(f"{' uses '.join(reversed(circle))}, which is a circle") from None
        for x in self.text.initial_values.values():
            for name in {*self.text.rates, self.time}.intersection(self.reach(x, through_states=False)):
                raise x.error_at(str(name), f"an initial value cannot use {quote(name)}, which changes with time")

    def _classify(self, relation: Relation) -> None:
        """Add a statement with ~ to the observations or to the priors, unless its response seems to be misspelt."""
        left, name = relation.left, relation.left.texts[0]
        if relation.density and "".join(left.texts) == f"{name}[{','.join(self.groups.get(name, '?'))}]":
            left = left[:1]  # Each element has the prior once, however many rows it has.
            self._names[left] = [name]
        if self.columns_of(left):
            self.observations.append(relation)
            return
        if relation.density and not self.columns_of(*relation.arguments.values()) and not relation.density.is_discrete:
            self.priors.append(relation._replace(left=left))
            return
        if relation.density and name in self.groups:
            raise left.error("a prior must be a continuous distribution, and cannot use a column")
        for name in filter(self.guessed.__contains__, self._names[left]):
            raise self._not_a_column(name)
        self.observations.append(relation)  # This is a model such as `0 ~ f(x, y)`.

    def _find_groups(self) -> dict[str, tuple[str, ...]]:
        groups: dict[str, tuple[str, ...]] = {}
        for x in self._expressions:
            for name, positions in x.indexed():
                columns = tuple(x.texts[k] for k in positions)
                for column in filter(self.guessed.__contains__, columns):
                    raise self._not_a_column(column)
                is_grouped = name in self.parameters and all(column in self.titles for column in columns)
                if is_grouped and groups.setdefault(name, columns) != columns:
                    both = " and ".join(quote(", ".join(names)) for names in (groups[name], columns))
                    raise x.error_at(name, f"{quote(name)} is indexed by both {both}")
            for k, _ in x.compared_labels():
                if x.texts[k] not in self.titles:
                    raise self._not_a_column(x.texts[k])
        return groups

    def _check_guesses(self) -> None:
        """Refuse a name that is more likely a mistake than a parameter."""
        sides = [x for relation in self.text.relations for x in relation.arguments.values()]
        informed = self.reach(*sides, *([self.sigma] if self.sigma else []))
        for name in self.reach(*(relation.left for relation in self.priors)):
            if name in self.guessed and name not in informed:
                raise self._not_a_column(name)
        if not any(self.columns_of(relation.left, *relation.arguments.values()) for relation in self.observations):
            raise GraphError(f"the formula names no column; {BACKTICK_HINT}", code="unknown_column")
        in_responses = set(self.reach(*(relation.left for relation in self.observations)))
        in_model, fitted = set(self.reach(*self.text.expressions)), self._fitted_names()
        for name in self.guessed:
            safepoint()
            texts = self._first_use[name].texts
            after = texts[texts.index(name) + 1 :][:1] if name in texts else []
            is_all_of_sigma = self.sigma is not None and self.sigma.texts == [name] and name not in in_model
            if name in self.text.headers or name in in_responses or is_all_of_sigma:
                raise self._not_a_column(name)
            if name[0].isdecimal():
                raise self.error_at(name, f"{quote(name)} is not a column; a product needs its sign, as in 2 * x")
            if name == "e" and after in (["^"], ["**"]):
                raise self.error_at(name, "for powers of Euler's number, use exp(x)")
            if after == ["["] and name not in self.groups:
                raise self.error_at(name, f"{quote(name)} is indexed, so it needs a start that gives its shape")
        for name in self.parameters:
            if name not in fitted and name not in self.settings.fixed:
                hint = suggestion(name, [*fitted.intersection(self.parameters), *self.formulas])
                raise self.error_at(name, f"no statement with ~ depends on {quote(name)}, so it cannot be fitted{hint}")
