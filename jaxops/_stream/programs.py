"""Compile stages. Those that are alike share a program, and several programs compile at once."""

import collections
import concurrent.futures
import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var
from jax.sharding import Sharding

from .._graph import Stage, bodies, bytes_of, type_of
from .._tree import is_key
from .likeness import Likeness, is_scalar, value_of
from .places import has_plain_dtype, keeping_64_bits
from .timing import compute_seconds

_MOST_THREADS = 8


class Program(NamedTuple):
    """A compiled stage. It takes the stage's inputs, and then its `Use.scalars`."""

    call: Callable[..., Any]
    shardings: Sequence[Sharding]  # Of its outputs.
    temporaries: int
    reused: int  # The bytes of donated inputs that its outputs take over.
    seconds: float


class Use(NamedTuple):
    """One stage's use of a program."""

    program: Program
    scalars: list[np.ndarray]  # The literals in which the stages that share the program differ.
    donated: list[Var]


class Compiler:
    """The programs of one streamed function, over all of its plans."""

    def __init__(self) -> None:
        self._likeness = Likeness()
        self._programs: dict[Hashable, concurrent.futures.Future[Program]] = {}

    def compile(
        self,
        stages: Sequence[Stage],
        shardings: dict[Var, Sharding],
        spent: Sequence[Iterable[Var]],
        whole: Sharding,
        context: Hashable,
        advance: Callable[[float], None],
    ) -> list[Use]:
        """A program for each stage, which may donate those inputs that are `spent`.

        `shardings` has those of the first inputs and of any outputs that have a place. The compiler
        chooses the others, which are added. `whole` is the sharding of a scalar.
        """
        kinds = list(map(self._likeness.of, stages))
        literals = [
            [a for e in stage.equations for a in e.invars if is_scalar(a)] for stage in stages
        ]
        values = [list(map(value_of, its_literals)) for its_literals in literals]
        varying: dict[int, set[int]] = collections.defaultdict(set)
        firsts: dict[int, list[bytes]] = {}
        for kind, own in zip(kinds, values, strict=True):
            first = firsts.setdefault(kind, own)
            varying[kind].update(n for n, value in enumerate(own) if value != first[n])

        uses = []
        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
            for number, (stage, kind) in enumerate(zip(stages, kinds, strict=True)):
                if not isinstance(whole, jax.NamedSharding):
                    shardings.update(dict.fromkeys(stage.outputs, whole))
                donated = _worth_donating(stage, spent[number])
                given = tuple(shardings[var] for var in stage.inputs)
                wanted = tuple(shardings.get(var) for var in stage.outputs)
                fixed = tuple(
                    None if n in varying[kind] else v for n, v in enumerate(values[number])
                )
                key = kind, fixed, given, wanted, tuple(donated), whole, context
                if key not in self._programs:
                    lifted = _with_scalars_as_inputs(stage, varying[kind])
                    given += (whole,) * len(varying[kind])
                    program, lowered = _lower(lifted, given, wanted, list(donated), whole)
                    seconds = compute_seconds(
                        _operations(stage.equations), bytes_of([*stage.inputs, *stage.outputs])
                    )
                    self._programs[key] = pool.submit(
                        _compile, program, lowered, seconds / whole.num_devices
                    )
                if None in wanted:
                    chosen = self._result(key).shardings
                    shardings.update(zip(stage.outputs, chosen, strict=True))
                scalars = [literals[number][n] for n in sorted(varying[kind])]
                uses.append((key, list(map(_as_array, scalars)), list(donated.values())))
            keys = dict.fromkeys(key for key, _, _ in uses)
            for key in keys:
                self._result(key)
                advance(100 / len(keys))
        return [Use(self._result(key), scalars, donated) for key, scalars, donated in uses]

    def _result(self, key: Hashable) -> Program:
        try:
            return self._programs[key].result()
        except Exception:  # The next call tries again, perhaps with more memory.
            self._programs = {
                key: future for key, future in self._programs.items() if not future.exception()
            }
            raise


def _worth_donating(stage: Stage, spent: Iterable[Var]) -> dict[int, Var]:
    """The spent inputs whose memory an output can have, by position."""
    spent = set(spent)
    wanted = collections.Counter(_kind(var) for var in stage.outputs if type_of(var).shape)
    donated = {}
    for position, var in enumerate(stage.inputs):
        if var in spent and wanted[_kind(var)]:
            wanted[_kind(var)] -= 1
            donated[position] = var
    return donated


def _kind(var: Var) -> Hashable:
    return type_of(var).shape, type_of(var).dtype


def _as_array(literal: Any) -> np.ndarray:
    return np.asarray(literal.val, type_of(literal).dtype)


def _with_scalars_as_inputs(stage: Stage, positions: set[int]) -> Stage:
    """`stage`, with a new input for each of these positions among its literal scalars."""
    inputs, count = list(stage.inputs), 0

    def replace(atom: Var | Literal, equation: JaxprEqn) -> Var | Literal:
        nonlocal count
        count += is_scalar(atom)
        if not is_scalar(atom) or count - 1 not in positions:
            return atom
        # A literal suits any mesh, but a variable must be on that of its equation.
        mesh = type_of([*equation.outvars, atom][0]).sharding.mesh
        whole = jax.NamedSharding(mesh, jax.P())
        inputs.append(Var(type_of(atom).update(weak_type=False, sharding=whole)))
        return inputs[-1]

    equations = [e.replace(invars=[replace(a, e) for a in e.invars]) for e in stage.equations]
    return dataclasses.replace(stage, equations=equations, inputs=inputs)


def abstract(var: Var, sharding: Sharding) -> jax.ShapeDtypeStruct:
    type_ = type_of(var)
    return jax.ShapeDtypeStruct(
        type_.shape, type_.dtype, sharding=sharding, weak_type=type_.weak_type
    )


def _lower(
    stage: Stage,
    given: Sequence[Sharding],
    wanted: Sequence[Sharding | None],
    donated: Sequence[int],
    whole: Sharding,
) -> tuple[Any, jax.stages.Lowered]:
    def streamed_stage(*inputs: jax.Array) -> list[jax.Array]:
        values: Mapping[Var, jax.Array] = dict(zip(stage.inputs, inputs, strict=True))
        return list(stage.run(values).values())

    # A program with no inputs learns its devices from its outputs.
    wanted = [s or whole for s in wanted] if not given and not any(wanted) else wanted
    program = jax.jit(
        streamed_stage, out_shardings=list(wanted), donate_argnums=donated, keep_unused=True
    )
    with keeping_64_bits(map(type_of, stage.inputs)), warnings.catch_warnings():
        # On a mesh, an output may have another sharding than the input that is donated for it.
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        return program, program.lower(*map(abstract, stage.inputs, given))


def _compile(program: Any, lowered: jax.stages.Lowered, seconds: float) -> Program:
    compiled = lowered.compile()
    use: Any = compiled.memory_analysis()
    return Program(
        callable_form(program, compiled),
        compiled.output_shardings,
        use.temp_size_in_bytes,
        use.alias_size_in_bytes,
        seconds,
    )


def callable_form(program: Any, compiled: jax.stages.Compiled) -> Callable[..., Any]:
    """In jax 0.10, a compiled program refuses the layout of every int4 array that it is given."""
    types = jax.tree.leaves(compiled.args_info)
    return compiled if all(has_plain_dtype(t) or is_key(t) for t in types) else program


def _operations(equations: Iterable[JaxprEqn]) -> float:
    """About how many operations of 16 bits the matmuls and convolutions of `equations` take."""
    total = 0.0
    for equation in equations:
        name, params = equation.primitive.name, equation.params
        if name in ("dot_general", "conv_general_dilated"):
            kernel, result = type_of(equation.invars[1]), type_of(equation.outvars[0])
            if name == "dot_general":
                axes = params["dimension_numbers"][0][1]
            else:
                axes = params["dimension_numbers"].rhs_spec[1:]
            total += result.size * math.prod(kernel.shape[a] for a in axes) * kernel.dtype.itemsize
        for body in bodies(equation):
            total += params.get("length", 1) * _operations(body.eqns)
    return total
