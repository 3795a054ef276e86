"""The trainer's images/s on one GPU, fed from host memory, against resident data and timm.

It needs the train extra, torch and timm. Each model and library compiles in a process of its own,
and is then timed alone.
"""

import contextlib
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxops

from ._harness import Target, parser, report

TIMM_NAMES = {
    "resnet50": "resnet50",
    "se_resnext50": "seresnext50_32x4d",
    "resnext101": "resnext101_32x4d",
}
WARM_UP = 4  # More steps than the reader reads ahead.


class Trainer:
    """The trainer's own step, reader and log, without its checkpoints."""

    def __init__(
        self, model: str, batch_size: int, devices: Sequence[Any], data: str = "synthetic"
    ) -> None:
        from jaxops.training.data import load  # timm's processes need not wait for these.
        from jaxops.training.settings import Settings
        from jaxops.training.step import Learner

        self.settings = Settings(data=data, model=model, batch_size=batch_size)
        dataset, mesh = load(data), Mesh(np.array(devices), ("data",))
        learner = Learner(self.settings, dataset)
        batches = dataset.train_batches(batch_size, seed=0)
        resident = jaxops.copy(next(batches), NamedSharding(mesh, PartitionSpec("data")))
        self.fed = True

        def reader() -> Iterator[Any]:
            while True:
                yield next(batches) if self.fed else resident

        policy = jaxops.Policy(mesh=mesh)
        self.executor = jaxops.ParallelExecutor(learner.train_step, mesh, policy, reader())
        self.state = self.executor.place(learner.initial_state())
        self.counter = jaxops.IterationCounter(to=policy)

    def compile(self) -> None:
        if (audit := self.executor.audit(self.state, iteration=next(self.counter))).findings:
            print(audit)

    def images_per_second(self, steps: int, fed: bool = True) -> float:
        """Fed steps gather and upload their batches, and are logged. Resident ones do neither."""
        from jaxops.training.outputs import Log, Progress

        self.fed = fed
        jax.block_until_ready([self._step() for _ in range(WARM_UP)])
        with tempfile.TemporaryDirectory() as out, Log(Path(out), self.settings, Progress()) as log:
            start = time.perf_counter()
            for _ in range(steps):
                outputs = self._step()
                if fed:
                    log.add(outputs)
            jax.block_until_ready(outputs)
            return steps * self.settings.batch_size / (time.perf_counter() - start)

    def _step(self) -> dict[str, jax.Array]:
        self.state, outputs = self.executor.run(self.state, iteration=next(self.counter))
        return outputs


def _jaxops(model: str, batch_size: int, steps: int) -> Iterator[dict[str, float]]:
    trainer = Trainer(model, batch_size, jax.devices()[:1])
    yield {}
    trainer.compile()
    yield {}
    with trainer.executor:
        resident = trainer.images_per_second(steps, fed=False)
        yield {"resident": resident, "fed": trainer.images_per_second(steps)}


def _timm(model: str, batch_size: int, steps: int) -> Iterator[dict[str, float]]:
    """The same model, loss and optimizer, on a batch that is already standardised on the GPU."""
    import timm
    import torch

    torch.backends.cudnn.benchmark = True
    layout = {"device": "cuda", "memory_format": torch.channels_last}
    network = timm.create_model(TIMM_NAMES[model], drop_rate=0.1).to(**layout)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    images = torch.randn(batch_size, 3, 224, 224).to(dtype=torch.bfloat16, **layout)
    labels = torch.randint(1000, (batch_size,)).to(images.device)
    compiled = torch.compile(network)

    def run(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            with torch.autocast(images.device.type, torch.bfloat16):
                logits = compiled(images)
                loss = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return count * batch_size / (time.perf_counter() - start)

    run(1)
    torch.cuda.empty_cache()  # The others need the memory.
    yield {}
    run(WARM_UP)
    yield {"timm": run(steps)}


_SIDES = {"timm": _timm, "jaxops": _jaxops}
_side: Iterator[dict[str, float]]  # In a worker: paused between its stages.


def _start(side: str, model: str, batch_size: int, steps: int) -> None:
    global _side
    _side = _SIDES[side](model, batch_size, steps)
    next(_side)


def _next_stage() -> dict[str, float]:
    return next(_side)


def main() -> None:
    arguments = parser(__doc__).parse_args()
    batch_size, steps = (4, 2) if arguments.quick else (256, 40)
    figures: dict[str, dict[str, float]] = {model: {} for model in TIMM_NAMES}
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        workers = {
            (side, model): stack.enter_context(ProcessPoolExecutor(1, spawn))
            for side in _SIDES
            for model in figures
        }
        starts = {job: workers[job].submit(_start, *job, batch_size, steps) for job in workers}
        for side, model in workers:
            if side != "timm":  # One at a time: XLA times kernels on the GPU to choose among them.
                starts[side, model].result()
                workers[side, model].submit(_next_stage).result()
                print(f"{model}, {side}: compiled", flush=True)
        wait(starts.values())
        # A side that failed comes last, so that its error costs no other figure.
        for side, model in sorted(workers, key=lambda job: bool(starts[job].exception())):
            starts[side, model].result()
            figures[model] |= workers[side, model].submit(_next_stage).result()
            workers[side, model].shutdown(wait=False)
            print(model, {name: round(x) for name, x in figures[model].items()}, flush=True)

    targets = [
        Target(f"{model}: fed / {other}", speeds["fed"] / speeds[other], bound)
        for model, speeds in figures.items()
        for other, bound in (("resident", 0.97), ("timm", 1.0))
    ]
    report("train", arguments.out, targets, {"images_per_second": figures})


if __name__ == "__main__":
    main()
