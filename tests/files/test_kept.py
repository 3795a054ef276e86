"""Numbers, ties and every finite value come back from a file, or an error says why not."""

import dataclasses
import enum
import json
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from flax import nnx
from weight_files import DTYPES, assert_same_bits, entry, random_bits, write, write_raw

import jaxops
from jaxops import IterationCounter, load, save

abstract = jax.ShapeDtypeStruct
ONES = np.ones(2, np.float32)


class Phase(enum.IntEnum):
    WARM_UP = 0
    DECAY = 1


@dataclasses.dataclass
class Progress:
    epoch: int = 0
    phase: Phase = Phase.WARM_UP


class Tied(nnx.Module):
    def __init__(self):
        self.decoder = nnx.Param(jnp.arange(2.0))
        self.encoder = self.decoder


def test_python_numbers_come_back_and_are_no_tensors(path, cpus):
    numbers = {"step": 2**70, "best": float("inf"), "rate": 0.1, "done": True, "z": 1j}
    numbers |= {"share": Fraction(1, 3), "cost": Decimal("0.10")}
    state = numbers | {"progress": Progress(3, Phase.DECAY), "counter": IterationCounter(2**40)}
    save(path, state | {"w": ONES}, dtype=jnp.bfloat16)
    assert list(safetensors.numpy.load_file(path)) == ["w"]
    like = dict.fromkeys(numbers, 0) | {"progress": Progress(), "w": ONES}
    like["counter"] = IterationCounter(to=cpus[2])
    loaded = load(path, like=like)
    assert repr([loaded[name] for name in numbers]) == repr(list(numbers.values()))
    assert (loaded["progress"].epoch, loaded["progress"].phase.name) == (3, "DECAY")
    assert (loaded["counter"].value, like["counter"].value) == (2**40, 0)
    assert jax.tree.leaves(next(loaded["counter"]))[0].devices() == {cpus[2]}
    assert load(path)["progress.epoch"] == 3
    names = {"{x}": jaxops.Stored("model.{x}", "o i -> i o")}  # No layout applies to a number.
    save(path.with_name("ruled"), numbers, names=names)
    assert load(path.with_name("ruled"), like=dict.fromkeys(numbers, 0), names=names) == numbers
    assert (
        load(path, like=like, skip="step")["step"] == load(path, like=like, only="w")["step"] == 0
    )


class Loop:
    def __init__(self, counter):
        self.counters = [counter]


@pytest.mark.parametrize("hide", [Loop, lambda x: lambda: next(x), lambda x: x.__next__])
def test_a_counter_that_an_object_hides_is_refused(path, hide):
    state = {"w": ONES, "loop": hide(IterationCounter(5))}
    with pytest.raises(ValueError, match=r"hold an IterationCounter:\n  loop "):
        save(path, state)
    with pytest.raises(ValueError, match=r"hold an IterationCounter:\n  loop "):
        load(write(path, {"w": ONES}), like=state)
    assert load(path, like=state, skip="loop")["loop"] is state["loop"]


@pytest.mark.parametrize("make", [Tied, lambda: type("Run", (dict,), {})(w=ONES)])
def test_a_counter_in_a_static_attribute_is_refused(path, make):
    state = {"run": make()}
    state["run"].counter = IterationCounter(5)
    with pytest.raises(ValueError, match=r"(Tied|Run) at run has .* a counter in a static field"):
        save(path, state)


def test_a_step_may_be_a_number_on_one_side_and_an_array_on_the_other(path):
    save(path, {"step": jnp.int32(7)})
    assert load(path, like={"step": 0})["step"] == 7
    assert load(path, like={"step": IterationCounter()})["step"].value == 7
    save(path, {"step": 8, "rate": 0.5})
    loaded = load(path, like=jax.eval_shape(lambda: {"step": 0, "rate": 1.0}))
    assert_same_bits(loaded, {"step": np.int32(8), "rate": np.float32(0.5)})
    for number, like in [
        (2**40, np.int32(0)),
        (0.5, np.int32(0)),
        (1, ONES),
        (1e300j, np.complex64(0)),
        (0.5, IterationCounter()),
    ]:
        save(path, {"step": number})
        with pytest.raises(ValueError, match=r"cannot hold the number .*\n  step "):
            load(path, like={"step": like})


def test_a_number_that_the_file_lacks_stays_unless_it_was_renamed(path):
    assert load(write(path, {"w": ONES}), like={"w": ONES, "dropout": 0.1})["dropout"] == 0.1
    save(path, {"w": ONES, "steps": 5})
    assert list(load(path, like={"w": ONES})) == ["w"]
    with pytest.raises(ValueError, match=r"no step \(nearest: steps\)"):
        load(path, like={"w": ONES, "step": 0})
    assert load(path, like={"w": ONES, "step": 0}, names={"step": "steps"})["step"] == 5


def test_a_python_number_takes_a_tensor_exactly_and_keeps_its_kind(path):
    write(path, {"rate": np.array(0.1), "tokens": np.array(2**40), "phase": np.array(1, np.int32)})
    like = {"phase": Phase.WARM_UP, "rate": 0.0, "tokens": 0}
    assert repr(load(path, like=like)) == repr({"phase": Phase.DECAY, "rate": 0.1, "tokens": 2**40})
    with pytest.raises(ValueError, match=r"cannot hold the number .*\n  rate "):
        load(path, like=like | {"rate": IterationCounter()})


@pytest.mark.parametrize(
    ("saved", "fresh"), [(0.3, None), (3, "none"), ([0.5], []), ([1, 2], [0]), ({"a": 1}, {})]
)
def test_a_number_is_not_lost_to_a_place_holder(path, saved, fresh):
    save(path, {"w": ONES, "best": saved})
    with pytest.raises(ValueError, match=r"numbers best.* would be lost"):
        load(path, like={"w": ONES, "best": fresh})
    assert load(path, like={"w": ONES, "best": fresh}, skip="best*")["best"] == fresh


def test_the_arrays_of_an_equinox_model_load_without_its_numbers(path):
    model = {"w": ONES, "dropout": eqx.nn.Dropout(0.1)}
    save(path, model)
    assert load(path, like=eqx.filter(model, eqx.is_array))["dropout"].p is None


def test_copied_metadata_does_not_bring_old_numbers(path):
    save(path, {"w": ONES, "step": 5})
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    assert metadata == {"format": "pt", "jaxops.numbers": json.dumps({"step": 5})}
    save(path, {"w": ONES}, metadata=metadata)
    assert list(load(path)) == ["w"]


def test_a_tied_variable_is_stored_once_and_loads_from_any_name(path):
    values, like = np.arange(2, dtype=np.float32), nnx.eval_shape(Tied)
    save(path, Tied(), names={"encoder": "embedding"})
    assert list(safetensors.numpy.load_file(path)) == ["embedding"]
    assert_same_bits(load(path), {"embedding": values, "decoder": values})
    for names in (["encoder"], ["decoder"], ["encoder", "decoder"]):
        model = load(write(path, dict.fromkeys(names, values)), like=like)
        assert model.encoder is model.decoder
        assert_same_bits(model.encoder[...], values)
    with pytest.raises(ValueError, match=r"tied in like, but not in the file:\n.* encoder differ"):
        load(write(path, {"encoder": values, "decoder": ONES}), like=like)
    assert_same_bits(load(path, like=like, skip="encoder").encoder[...], ONES)
    assert load(path, like=Tied(), skip="*coder").encoder[...].tolist() == [0, 1]


def test_one_array_at_two_paths_is_stored_once_and_is_tied_as_like_is(path):
    shared = jnp.arange(2.0)
    tree = {"embed": shared, "head": shared}
    save(path, tree)
    assert list(safetensors.numpy.load_file(path)) == ["embed"]
    tied, apart = load(path, like=tree), load(path, like=jax.eval_shape(lambda: tree))
    assert tied["embed"] is tied["head"]
    assert_same_bits(jax.jit(lambda x: x, donate_argnums=0)(apart), tree)
    assert_same_bits(load(path, like={"head": shared}), {"head": shared})
    assert_same_bits(load(write(path, {"head": ONES}), like=tree), dict.fromkeys(tree, ONES))
    different = {"embed": ONES, "head": -ONES}
    assert_same_bits(load(write(path, different), like=tree), different)
    with pytest.raises(ValueError, match=r"cannot be found .*\n  third "):
        load(path, like=tree | {"third": shared})


def test_one_array_in_two_parts_or_layouts_is_stored_in_each(path):
    square = np.arange(4, dtype=np.float32).reshape(2, 2)
    names = {"q": jaxops.Stored("qk", part=np.s_[:2]), "k": jaxops.Stored("qk", part=np.s_[2:])}
    names["t"] = jaxops.Stored("t", "a b -> b a")
    save(path, dict.fromkeys("qktw", square), names=names)
    expected = {"qk": np.concatenate([square, square]), "t": square.T, "w": square}
    assert_same_bits(safetensors.numpy.load_file(path), expected)


@pytest.mark.parametrize("cast", ["bfloat16", "float16", "float32", "float8_e4m3fn"])
def test_dtype_casts_wide_floats_as_numpy_does_and_nothing_else(path, cast):
    wide, tensors, expected = ["bfloat16", "float16", "float32", "float64"], {}, {}
    with np.errstate(all="ignore"):
        for dtype in [x for x in DTYPES if "float" in x] + ["int32", "bool", "complex64"]:
            tensors[dtype] = expected[dtype] = values = random_bits((4099,), dtype)
            if dtype in wide:
                values[np.isfinite(values) & ~np.isfinite(values.astype(float).astype(cast))] = 1
                expected[dtype] = values.astype(float).astype(cast)
        loaded = load(write(path, tensors), dtype=cast)
        save(path, tensors, dtype=cast)
        for result in (loaded, load(path)):
            for name, values in expected.items():
                assert result[name].dtype == values.dtype
                ours = np.asarray(result[name])
                np.testing.assert_array_equal(ours.astype(complex), values.astype(complex))
    with pytest.raises(TypeError, match="cannot be int8"):
        load(path, dtype=np.int8)


def test_a_dtype_that_cannot_hold_the_result_is_refused(path):
    with pytest.raises(ValueError, match=r"no such dtype:\n  w .* as float8_e3m4"):
        save(path, {"w": ONES}, dtype=jnp.float8_e3m4)
    write(path, {"w": ONES * 6.5, "large": ONES * 7, "nan": ONES * np.nan})
    with pytest.raises(TypeError, match="cannot be float6_e2m3fn"):
        load(path, dtype=jnp.float6_e2m3fn)
    assert load(path, only="w", dtype=jnp.float4_e2m1fn)["w"].tolist() == [6, 6]
    for name in "large", "nan":
        with pytest.raises(ValueError, match="does not fit in float4_e2m1fn"):
            load(path, only=name, dtype=jnp.float4_e2m1fn)


def test_each_leaf_gets_the_dtype_of_its_like(path):
    like = {"a": abstract((2,), np.float32), "b": abstract((2,), np.float16)}
    loaded = load(write(path, {name: ONES.astype(jnp.bfloat16) for name in like}), like=like)
    assert_same_bits(loaded, {"a": ONES, "b": ONES.astype(np.float16)})


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.float32(65520), "float16"),
        (np.array(-1e5, jnp.bfloat16), "float16"),
        (np.finfo(np.float32).min, "bfloat16"),
        (np.float64(1e39), "float32"),
        (np.float16(500), "float8_e4m3fn"),
    ],
)
@pytest.mark.parametrize("layout", ["a b -> a b", "a b -> b a"])
def test_a_cast_that_destroys_a_finite_number_is_an_error(path, value, dtype, layout):
    values = np.zeros((1024, 1024), value.dtype)
    values[-1, -3:] = np.inf, np.nan, value
    names = {"w": jaxops.Stored("variance", layout)}
    write(path, {"variance": values})
    with pytest.raises(ValueError, match=f"'variance' in .* does not fit in {dtype}"):
        load(path, like={"w": abstract(values.shape, dtype)}, names=names)
    with pytest.raises(ValueError, match=f"cannot be cast:\n  w .* does not fit in {dtype}"):
        save(path, {"w": values}, names=names, dtype=dtype)
    assert_same_bits(safetensors.numpy.load_file(path), {"variance": values})


def test_float8_is_widened_only_if_its_scale_is_loaded_too(path):
    write(path, {"up.weight": ONES.astype(jnp.float8_e4m3fn), "up.weight_scale": ONES})
    like = {"up": {"weight": abstract((2,), jnp.bfloat16)}}
    for choice in ({}, {"only": "*.weight"}, {"skip": "*scale"}):
        with pytest.raises(ValueError, match=r"widened without their scales:\n.*up\.weight_scale"):
            load(path, like=like, **choice)
    like["up"]["weight_scale"] = ONES
    assert load(path, like=like)["up"]["weight"].dtype == jnp.bfloat16
    write(path, jax.device_get(load(path)) | {"up.input_scale": ONES})
    assert load(path, like=like, skip="*.input_scale")["up"]["weight"].dtype == jnp.bfloat16


def test_a_tensor_of_an_unknown_dtype_blocks_no_other(path):
    header = {"w": entry("F32", [2], 0, 8), "packed": entry("Q4_K", [256], 8, 11)}
    write_raw(path, header, ONES.tobytes() + bytes(3))
    for choice in ({"only": "w"}, {"skip": "packed"}, {"like": {"w": ONES}, "skip": "p*"}):
        assert_same_bits(load(path, **choice), {"w": ONES})


def test_what_release_0_2_saved_loads_as_it_did():
    path = Path(__file__).parents[1] / "data" / "weights-format-1" / "model.safetensors"
    arrays = {"w": np.arange(6).reshape(2, 3).astype(jnp.bfloat16), "a/b": np.int8([1, -2])}
    arrays["f4"] = np.array([0.5, -6], jnp.float4_e2m1fn)
    like = {"arrays": arrays, "key": jax.random.key(0), "tied": nnx.eval_shape(Tied), "step": 0}
    loaded = load(path, like=like)
    assert_same_bits(loaded["arrays"], arrays)
    assert loaded["key"] == jax.random.key(7)
    assert (loaded["tied"].encoder[...].tolist(), loaded["step"]) == ([0, 1], 0)
    names = ["arrays.a/b", "arrays.f4", "arrays.w", "key", "tied.decoder", "tied.encoder"]
    assert list(load(path)) == names
