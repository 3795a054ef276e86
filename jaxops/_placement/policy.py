"""Rules that give each leaf of a tree its placement."""

import dataclasses
import fnmatch
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.sharding import Mesh, NamedSharding, Sharding

from .._text.table import Table
from .._tree import (
    Problem,
    PyTree,
    Refusal,
    every_path,
    flatten,
    format_type,
    grouped,
    leaf_paths,
    opened,
    placeable,
    raise_leaf_errors,
    unwrapped,
)
from .placement_tree import flatten_placements, shardings_from_tree
from .shardings import (
    Pinned,
    Placement,
    ambient_mesh,
    check_placement,
    describe_sharding,
    sharding_problem,
    to_sharding,
)

PlacementRule: TypeAlias = Placement | Callable[[tuple[int, ...], Any], Placement | None] | None


@dataclasses.dataclass(frozen=True, init=False)
class Policy:
    """Where each leaf of a tree belongs, by its path. Frozen and hashable.

    Args:
        rules: Globs over slash-joined paths (as in `fnmatchcase`, so `*` crosses slashes), each
            with a placement. The first rule that matches a leaf, at any of its paths, wins. Here a
            function `(shape, dtype) -> placement` is a placement too. A rule may match nothing,
            since one policy may serve several trees; `explain` and `validate` point it out.
            A path starts at the root of the tree, and an NNX variable's has no trailing `value`.
        default: For leaves that no rule matches. `None` replicates them over `mesh` or, without
            one, is the default device.
        mesh: The mesh that each `PartitionSpec` refers to. By default, that of `jax.set_mesh`.

    Examples:
        >>> policy = jaxops.Policy({"ema/*": jaxops.pinned()})
        >>> state = jaxops.place({"w": np.ones(3), "ema": {"w": np.ones(3)}}, policy)
        >>> state["w"].sharding.memory_kind, state["ema"]["w"].sharding.memory_kind
        ('device', 'pinned_host')
    """

    rules: tuple[tuple[str, PlacementRule], ...]
    default: PlacementRule
    mesh: Mesh | None

    def __init__(
        self,
        rules: Mapping[str, PlacementRule] | Iterable[tuple[str, PlacementRule]] = (),
        default: PlacementRule = None,
        mesh: Mesh | None = None,
    ) -> None:
        pairs = tuple(dict(rules).items())
        for pattern, rule in (*pairs, ("*", default)):
            if not isinstance(pattern, str):
                raise TypeError(f'A rule needs a glob such as "params/*", not {pattern!r}.')
            if not callable(rule) or isinstance(rule, Mesh):  # A mesh is a decorator too.
                check_placement(rule)
        if not (mesh is None or isinstance(mesh, Mesh)):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, not a {type(mesh).__name__}.")
        vars(self).update(rules=pairs, default=default, mesh=mesh)

    def shardings(self, tree: PyTree) -> PyTree:
        """A tree of `Sharding`, for `in_shardings`, `out_shardings` or orbax.

        Leaves may be abstract. A Python number counts as the scalar that `jit` makes of it, and
        any other leaf that is not an array gets `None`.

        Raises:
            ValueError: Lists every leaf whose device is absent or whose shape does not divide.
        """
        flat = flatten(tree, not_static=None)
        shardings, problems = resolve(self, flat.tree, list(map(placeable, flat.leaves)))
        raise_leaf_errors(flat.tree, problems)
        return flat.rebuild(shardings)

    def explain(self, tree: PyTree) -> Table:
        """A table of each leaf and the rule that places it, and of rules that place nothing.

        A leaf that cannot be placed shows why, so this also serves to debug a refusal.
        """
        tree = opened(tree)
        leaves = list(map(placeable, jax.tree.leaves(tree)))
        shardings, problems = resolve(self, tree, leaves)
        rows = []
        names = zip(leaf_paths(tree), every_path(tree), strict=True)
        for index, ((path, paths), leaf) in enumerate(zip(names, leaves, strict=True)):
            if leaf is not None:
                pattern, _ = self._match(paths)
                problem = problems.get(index)
                where = problem.cause if problem else describe_sharding(shardings[index])
                rows.append((path or "(root)", format_type(leaf), pattern or "(default)", where))
        notes = [f'Rule "{glob}" matched nothing.' for glob in unmatched_rules(self, tree)]
        return Table(("leaf", "type", "rule", "placement"), rows, notes)

    def _match(self, paths: list[str]) -> tuple[str | None, PlacementRule]:
        """The first rule that matches any path of a leaf."""
        matches = (
            pair for pair in self.rules for path in paths if fnmatch.fnmatchcase(path, pair[0])
        )
        return next(matches, (None, self.default))

    def _sharding(self, paths: list[str], leaf: Any, mesh: Mesh | None) -> Sharding:
        _, rule = self._match(paths)
        if callable(rule):
            # The dtype after narrowing, so that a leaf and its copy are placed alike.
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
            rule = rule(leaf.shape, dtype)
        return to_sharding(rule, mesh if self.mesh is None else self.mesh)


Target: TypeAlias = Placement | Policy | PyTree
"""What `to` may be: a placement, a policy, or a tree of placements or a prefix of one."""


def placements_in(to: Target | None) -> list[PlacementRule]:
    """Every placement or function in `to`, each without its `pinned(...)`."""
    if isinstance(to, Policy):
        rules = [to.default, *(rule for _, rule in to.rules)]
    else:
        rules = [placement for _, placement in flatten_placements(to)[0]]
    return [rule.placement if isinstance(rule, Pinned) else rule for rule in rules]


def unmatched_rules(policy: Policy, tree: PyTree) -> list[str]:
    """The globs of `policy` that place no leaf of the `opened` tree."""
    pairs = zip(every_path(tree), jax.tree.leaves(tree), strict=True)
    used = {policy._match(paths)[0] for paths, leaf in pairs if placeable(leaf) is not None}
    return [glob for glob, _ in policy.rules if glob not in used]


def resolve(
    to: Target | None, tree: PyTree, leaves: Sequence[Any], mesh: Mesh | None = None
) -> tuple[list[Any], dict[int, Problem]]:
    """The sharding that `to` gives each leaf, and the problems of those that it cannot place.

    `leaves` are those of the `opened` or `wrapped` tree, with `None` for each that is to get no
    sharding. `mesh` stands in for the ambient mesh.
    """
    chosen: list[Any]
    if to is None or isinstance(to, Placement):
        only = _attempt(to_sharding, to, mesh)
        chosen = [None if leaf is None else only for leaf in leaves]
        if not _may_fail(only):
            return chosen, {}
    elif isinstance(to, Policy):
        mesh = ambient_mesh() if mesh is None else mesh
        chosen = [
            None if leaf is None else _attempt(to._sharding, paths, leaf, mesh)
            for paths, leaf in zip(every_path(tree), leaves, strict=True)
        ]
    else:
        chosen = shardings_from_tree(to, tree, leaves, mesh)
    problems = {}
    for sharding, indices in grouped(chosen).items():
        for index in indices if _may_fail(sharding) else ():
            if isinstance(sharding, Problem):
                chosen[index], problems[index] = None, sharding
            elif problem := sharding_problem(leaves[index].shape, sharding):
                problems[index] = problem
    return chosen, problems


def with_context(to: Target | None) -> Target:
    """`to`, with this thread's ambient mesh and default device written in, for another thread."""
    if isinstance(to, Policy):
        mesh = ambient_mesh() if to.mesh is None else to.mesh
        default = to_sharding(None, mesh) if to.default is None else to.default
        return dataclasses.replace(to, mesh=mesh, default=default)
    entries, structure = flatten_placements(to)
    return unwrapped(structure.unflatten(to_sharding(placement) for _, placement in entries))


def _may_fail(choice: Sharding | Problem | None) -> bool:
    return isinstance(choice, Problem) or (isinstance(choice, NamedSharding) and bool(choice.spec))


def _attempt(choose: Callable[..., Sharding], *arguments: object) -> Sharding | Problem:
    try:
        return choose(*arguments)
    except Refusal as refusal:
        return refusal.problem
