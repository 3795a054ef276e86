"""The audit of the program that a run would start."""

import dataclasses

import jax
import numpy as np

from .._audit import audit
from .._jax.settings import keep_mesh
from .._report import Report, validate
from .._tree import PyTree, opened, unwrapped
from .options import RunOptions
from .runner import MeshRunner, StepBatch, check_fetch


def audit_run(runner: MeshRunner, state: PyTree, batch: StepBatch, options: RunOptions) -> Report:
    """All that `audit` reports, with the leaves of `state` that a run would have to move."""
    with keep_mesh(), jax.set_mesh(runner.placer.mesh):
        placed, program = runner.program_for(state, batch, options)
        try:
            traced = program.trace(placed, batch.tree, **options.traced)
        except (TypeError, ValueError):
            # The audit finds the cause by tracing with state in other places, or raises too.
            _, program = runner.program_for(placed, batch, options, for_any_state=True)
        else:
            check_fetch(traced, options)
        report = audit(program, placed, batch.tree, **options.traced)
    places = jax.tree.map(lambda leaf: leaf.sharding, placed)
    strays = [
        dataclasses.replace(finding, path=f"state/{finding.path}".rstrip("/"))
        for finding in validate(state, places).findings
    ]
    advice = [*report.advice, *validate(placed, runner.placer.policy).advice]
    return dataclasses.replace(report, findings=[*report.findings, *strays], advice=advice)


def zeros_if_abstract(feed: PyTree) -> PyTree:
    """`feed`, with zeros that take no host memory in place of each abstract array."""

    def concrete(leaf: object) -> object:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)
        return leaf

    return unwrapped(jax.tree.map(concrete, opened(feed)))
