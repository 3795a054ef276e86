"""Choose which arrays of a graph are cut, and into which runs of rows."""

import collections
from collections.abc import Collection
from typing import NamedTuple

from jax.extend.core import Var

from .._tree import is_key, size_of
from .graph import Graph, type_of, variables
from .groups import Groups
from .lookups import adds_to_rows
from .rows import has_plain_rows, row_operands, rows_filled, rows_taken, runs_of_rows


class Runs(NamedTuple):
    """The runs of rows of each variable that is cut.

    Attributes:
        weights: Those of the variables that share rows with an input or output on the host.
    """

    of_variable: dict[Var, list[range]]
    weights: set[Var]


def choose_runs(
    graph: Graph, on_host: set[Var], uncut: Collection[Var], piece_bytes: float
) -> Runs:
    """Variables that share rows are cut alike."""
    groups: Groups[Var] = Groups()
    joined: set[Var] = set()
    edges: dict[Var, list[int]] = collections.defaultdict(list)
    for equation in graph.equations:
        if (positions := row_operands(equation)) is not None:
            arrays = variables(equation.invars[n] for n in positions)
            groups.join([*equation.outvars, *(var for var in arrays if not is_key(type_of(var)))])
        elif adds_to_rows(equation):
            groups.join([*equation.outvars, *variables(equation.invars[:1])])
        elif (rows := rows_taken(equation)) and isinstance(equation.invars[0], Var):
            edges[equation.invars[0]] += rows.start, rows.stop
        elif filled := rows_filled(equation):
            joined.add(equation.outvars[0])
            edges[equation.outvars[0]] += [e for rows in filled for e in (rows.start, rows.stop)]
    made = [var for equation in graph.equations for var in equation.outvars]
    large = [var for var in on_host if size_of(type_of(var)) > 4 * piece_bytes]
    members: dict[Var, list[Var]] = {groups.leader(var): [] for var in [*large, *graph.stacked]}
    for var in [*graph.inputs, *made]:
        members.get(groups.leader(var), []).append(var)
    chosen = Runs({}, set())
    for group in members.values():
        is_on_host = not on_host.isdisjoint(group)
        if not is_on_host:  # Or a scan over a batch would cut every activation.
            group = [var for var in group if var in graph.stacked and var in joined]
        if not group or any(var in uncut or not has_plain_rows(type_of(var)) for var in group):
            continue
        count = type_of(group[0]).shape[0]
        row_bytes = max(size_of(type_of(var)) for var in group) / count if is_on_host else 0
        demanded = [0, count, *(edge for var in group for edge in edges[var])]
        if len(runs := runs_of_rows(demanded, row_bytes, piece_bytes)) > 1:
            chosen.of_variable.update(dict.fromkeys(group, runs))
            chosen.weights.update(group if is_on_host else ())
    return chosen
