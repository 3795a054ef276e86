"""What a leaf, a container, a path and a tie are, and errors that name leaves.

A tree is a pytree, in which mappings, dataclasses, namespaces and deques that hold arrays are
containers too. One that contains itself, or is nested more than 100 deep, is a `ValueError` in
`flatten`, `wrapped` and `opened`: call one of them before any other walk.

A **tie** is one NNX variable, module or `Rngs` at several paths. Variables in an `nnx.State` are
not tied. There are three ways to walk a tree:

    flat = flatten(tree)        # To change leaves. A tied leaf is in `flat.leaves` once.
    flat.paths()                # Every path of each leaf.
    raise_leaf_errors(flat.tree, problems)
    flat.rebuild(new_leaves)    # The user's types, with the ties kept.

    plain = wrapped(tree)       # To pass through `jit` or `jax.tree`. A tied leaf is in it once,
    unwrapped(plain)            # so it can be donated. Containers and ties are `Container` nodes.

    opened(tree)                # Only to read. A tied leaf is at each of its paths.

The copies give a `wrapped` tree back wrapped, and a policy sees every path of its tied leaves.

One array at two paths of a plain tree is no tie, since nothing updates it in place, and a copy
gives each path memory of its own. `same_arrays(leaves)` finds such arrays, for `save` and `load`.

Any other object is a leaf. `hidden_arrays(leaves)` gives a `Problem` for each that holds arrays
nonetheless, such as a closure, a partial, a torch module or a `jax.Ref`. Whatever copies or stores
a tree refuses those. `hides_arrays(leaf)` is the test for one leaf. `flatten` itself refuses arrays
in the static fields of a pytree.
"""

from .flat import Flat, every_path, flatten, same_arrays, with_every_path
from .foreign import dtype_of, gpu_of, is_foreign, library_of, read_on_host, view_on_gpu
from .hidden import HIDES_ARRAYS, hidden_arrays, hiders, hides_arrays, is_data
from .leaves import (
    PyTree,
    as_native,
    format_type,
    grouped,
    has_shape,
    holds_numbers,
    is_array,
    is_key,
    is_native,
    leaf_paths,
    native_leaves,
    nnx_types,
    path_text,
    placeable,
    raise_leaf_errors,
    size_of,
)
from .nesting import check_nesting, one_level
from .problems import Problem, Refusal, is_narrowed, narrowing_problem
from .wrapping import opened, unwrapped, wrapped, wrapped_and_arrays

__all__ = [
    "HIDES_ARRAYS",
    "Flat",
    "Problem",
    "PyTree",
    "Refusal",
    "as_native",
    "check_nesting",
    "dtype_of",
    "every_path",
    "flatten",
    "format_type",
    "gpu_of",
    "grouped",
    "has_shape",
    "hidden_arrays",
    "hiders",
    "hides_arrays",
    "holds_numbers",
    "is_array",
    "is_data",
    "is_foreign",
    "is_key",
    "is_narrowed",
    "is_native",
    "leaf_paths",
    "library_of",
    "narrowing_problem",
    "native_leaves",
    "nnx_types",
    "one_level",
    "opened",
    "path_text",
    "placeable",
    "raise_leaf_errors",
    "read_on_host",
    "same_arrays",
    "size_of",
    "unwrapped",
    "view_on_gpu",
    "with_every_path",
    "wrapped",
    "wrapped_and_arrays",
]
