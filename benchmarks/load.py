"""`jaxops.load` beside other loaders, each as the first call of a fresh process.

It needs Linux, torch, orbax, fastsafetensors, runai-model-streamer and 30 GiB of disk.
"""

import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ._harness import GIB, KIB, Target, parser, report
from .load_trials import Figures

Shapes = Mapping[str, tuple[int, ...]]
Results = Mapping[str, list[Figures]]  # By trial, the figures of each of its processes.
# As by default, JAX reserves its memory at its first array. A small share leaves the GPU to others.
PREALLOCATED = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.15"}


class Trial(NamedTuple):
    function: str  # Of `load_trials`.
    file: str  # Of `contents`.
    arguments: tuple[str, ...] = ()
    processes: int = 1
    cold: bool = False


# Short times and the disk's vary most, so those are the median of several processes.
CASES = {
    "cached": {
        "jaxops": Trial("jaxops_load", "model", processes=3),
        "with a table": Trial("jaxops_load_stacked", "model", processes=3),
        "safetensors.torch": Trial("safetensors_torch", "model"),
    },
    "scaling": {
        "float32": Trial("jaxops_load", "float32"),
        "float32 to bfloat16": Trial("jaxops_load", "float32", ("bfloat16",), processes=3),
        "a tenth of the bytes": Trial("jaxops_load", "tenth"),
        "many tensors": Trial("jaxops_load", "many"),
        "a tenth of the tensors": Trial("jaxops_load", "few"),
    },
    "peers": {
        "device_put on a memmap": Trial("memmap_device_put", "model"),
        "orbax": Trial("orbax_restore", "model"),
        "safetensors.flax": Trial("safetensors_flax", "model"),
    },
    "cold": {
        "cold jaxops": Trial("jaxops_load", "model", processes=3, cold=True),
        "cold Run:ai": Trial("runai_streamer", "model", processes=3, cold=True),
    },
    "cold-peers": {
        "cold 16 readers": Trial("sixteen_readers", "model", cold=True),
        "cold fastsafetensors": Trial("fastsafetensors", "model", cold=True),
    },
    "pinned": {"to pinned float32 and back": Trial("jaxops_pinned_and_back", "state")},
    "saves": {
        "save with a table": Trial("jaxops_save_stacked", "model"),
        "write from memory": Trial("write_from_memory", "model"),
    },
    "save-peers": {
        "orbax's stops": Trial("orbax_stops", "state", ("alone",)),
        "orbax's stops after to_numpy": Trial("orbax_stops", "state", ("to_numpy",)),
        "jaxops.save": Trial("jaxops_save", "state"),
        "safetensors.flax.save_file": Trial("safetensors_flax_save", "state"),
    },
}


def llama(layers: int, shrink: int) -> Shapes:
    """The widths of Llama 3.2 3B, with an untied head. 30 layers are 7.1 GiB of bfloat16."""
    width, inner, keys, words = (size // shrink for size in (3072, 8192, 1024, 128256))
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {"lm_head": (words, width), "model.embed_tokens": (words, width)}
    shapes |= {f"model.layers.{n}.{name}": layer[name] for n in range(layers) for name in layer}
    return {f"{name}.weight": shape for name, shape in {**shapes, "model.norm": (width,)}.items()}


def contents(shrink: int) -> dict[str, tuple[Shapes, str]]:
    """The tensors of each file, and their dtype."""

    def small(count: int) -> Shapes:
        return {f"layers.{number}.weight": (8, KIB) for number in range(count // shrink)}

    model = llama(30, shrink)
    tenth = {name: (shape[0] // 10, *shape[1:]) for name, shape in model.items()}
    return {
        "model": (model, "BF16"),
        "float32": (llama(12, shrink), "F32"),
        "tenth": (tenth, "BF16"),
        "many": (small(20_000), "BF16"),
        "few": (small(2_000), "BF16"),
        "state": (llama(30, 2 * shrink), "BF16"),
    }


def write(path: Path, shapes: Shapes, dtype: str) -> None:
    """Write a file of normal values, without holding it in memory."""
    values = np.random.default_rng(0).standard_normal(2**23, np.float32)
    values = values.astype({"BF16": jnp.bfloat16, "F32": np.float32}[dtype])
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * values.itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, end, values.nbytes):
            file.write(values.view(np.uint8)[: end - start].data)
    partial.rename(path)


def prepare(trials: Mapping[str, Trial], folder: Path, shrink: int) -> None:
    """Write the files that `trials` read, unless they are there."""
    folder.mkdir(parents=True, exist_ok=True)
    needed = {trial.file for trial in trials.values()}
    for name, (shapes, dtype) in contents(shrink).items():
        if name in needed and not (folder / f"{name}.safetensors").exists():
            write(folder / f"{name}.safetensors", shapes, dtype)
    if "orbax" in trials and not (folder / "model.orbax").exists():
        run({"writing orbax's checkpoint": Trial("orbax_write", "model")}, folder)
    os.sync()  # Or the disk would be busy during the trials.


@contextlib.contextmanager
def started(trial: Trial, folder: Path) -> Iterator[subprocess.Popen[str]]:
    arguments = (trial.function, folder / f"{trial.file}.safetensors", *trial.arguments)
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks.load_trials", *arguments],
        env=os.environ | PREALLOCATED,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield process


def run(trials: Mapping[str, Trial], folder: Path) -> Results:
    """The processes start up together, and take turns. A failure does not stop the others."""
    results: dict[str, list[Figures]] = {}
    with contextlib.ExitStack() as stack:
        processes = [
            (name, stack.enter_context(started(trial, folder)))
            for turn in range(max(trial.processes for trial in trials.values()))
            for name, trial in trials.items()
            if turn < trial.processes
        ]
        ready = ["ready\n" in (process.stdout or ()) for _, process in processes]
        for (name, process), is_ready in zip(processes, ready, strict=True):
            if trials[name].cold:
                evict(folder / f"{trials[name].file}.safetensors")
            output, _ = process.communicate("go\n" if is_ready else None)
            if process.returncode:
                print(name, "failed", flush=True)
            else:
                results.setdefault(name, []).append(json.loads(output.splitlines()[-1]))
                print(name, results[name][-1], flush=True)
    return results


def evict(path: Path) -> None:
    """Drop a file from the page cache."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def targets(results: Results) -> list[Target]:
    """Those targets whose trials have all run."""

    def median(name: str, figure: str = "seconds") -> float:
        values = [figures.get(figure, math.nan) for figures in results.get(name, [{}])]
        return statistics.median(values)

    def lead(ours: str, *peers: str) -> float:
        return float(np.min([median(peer) for peer in peers])) / median(ours)

    def speed(name: str) -> float:
        return median(name, "file") / median(name)

    def memory(figure: str, base: str) -> float:
        loads = ("jaxops", "float32", "float32 to bfloat16", "a tenth of the bytes")
        return float(np.max([median(name, figure) / median(name, base) for name in loads]))

    fastest = lead("jaxops", "safetensors.torch", "device_put on a memmap", "orbax")
    table, saved = "with a table", "save with a table"
    table_host = median(table, "host_growth") / median(table, "pool")
    table_gpu = median(table, "gpu_peak") / median(table, "result")
    cast = speed("float32 to bfloat16") / max(speed("float32"), speed("jaxops"))
    by_bytes = lead("a tenth of the bytes", "jaxops")
    by_tensors = lead("a tenth of the tensors", "many tensors")
    found = [
        Target("cached, against the fastest peer", fastest, 7),
        Target("cached, against safetensors.flax", lead("jaxops", "safetensors.flax"), 20),
        Target("cold, against 16 readers", lead("cold jaxops", "cold 16 readers"), 0.9),
        Target("cold, against Run:ai's streamer", lead("cold jaxops", "cold Run:ai"), 0.95),
        Target("with a table, time over a plain load's", lead("jaxops", table), 2, at_most=True),
        Target("with a table, against safetensors.torch", lead(table, "safetensors.torch"), 3),
        Target("with a table, host memory over the pool", table_host, 1.1, at_most=True),
        Target("with a table, GPU memory over the result", table_gpu, 1.1, at_most=True),
        Target("save, time over a bare write's", lead("write from memory", saved), 1.15, "x", True),
        Target("save, host memory", median(saved, "host_growth") / GIB, 1.25, "GiB", True),
        Target("float32 to bfloat16, against the faster uncast load", cast, 0.7),
        Target("host memory, over the pool", memory("host_growth", "pool"), 1.1, at_most=True),
        Target("GPU memory, over the result", memory("gpu_peak", "result"), 1.05, at_most=True),
        Target("time for ten times the bytes", by_bytes, 12, at_most=True),
        Target("time for ten times the tensors", by_tensors, 12, at_most=True),
    ]
    return [target for target in found if not math.isnan(target.measured)]


def main(arguments: Sequence[str] | None = None) -> None:
    options = parser(__doc__)
    options.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options.add_argument("--files", type=Path, help="a folder in which to keep the generated files")
    options.add_argument("--prepare", action="store_true", help="only generate the files")
    args = options.parse_args(arguments)
    args.out.mkdir(parents=True, exist_ok=True)
    trials = {name: trial for case in args.cases for name, trial in CASES[case].items()}
    with tempfile.TemporaryDirectory(dir=args.out) as temporary:
        folder = Path(args.files or temporary, "quick" if args.quick else "full").resolve()
        prepare(trials, folder, shrink=16 if args.quick else 1)
        if args.prepare:
            return
        results = run(trials, folder)
    report("load", args.out, targets(results), results)
    if failed := [name for name in trials if len(results.get(name, [])) < trials[name].processes]:
        raise SystemExit(f"These trials failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
