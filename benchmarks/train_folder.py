"""ResNet-50's images/s from a folder of JPEGs with random crops, against timm and torch's loader.

It needs the train extra, torch, torchvision and timm. Without --data the JPEGs are generated, with
about the sizes and bytes of ImageNet's. The sides take turns, with each number of workers.
"""

import gc
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from ._harness import Target, parser, report
from .train import Staged, Trainer, timm_step

MODEL = "resnet50"
SIZES = ((500, 375), (500, 333), (375, 500), (500, 375))
# In batches for each worker. The warm-up uses up all that a loader can have read ahead. Workers
# still drift a batch or two apart, so a timing must be much longer than that.
WARM_UP, TIMED = 4, 15
RESIDENT_STEPS = 24


def write_jpeg(path: Path, seed: int) -> None:
    """Noise at several scales, as a photo has."""
    rng = np.random.default_rng(seed)
    width, height = SIZES[seed % len(SIZES)]
    pixels = 6 * rng.standard_normal((height, width, 1), np.float32)
    for grain, weight in ((64, 0.6), (8, 0.25), (2, 0.15)):
        coarse = Image.fromarray(rng.integers(0, 256, (height // grain, width // grain, 3), "u1"))
        pixels = pixels + np.float32(weight) * np.asarray(coarse.resize((width, height)))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=92, subsampling=0)


def write_folder(folder: Path, classes: int) -> Path:
    """Two training images of each class, and one test image."""
    paths = [folder / f"train/{label}/{n}.jpg" for label in range(classes) for n in range(2)]
    paths.append(folder / "val/0/0.jpg")
    with ThreadPool() as pool:
        pool.starmap(write_jpeg, zip(paths, itertools.count()))
    return folder


def _jaxops(folder: Path, batch_size: int, counts: Sequence[int]) -> Iterator[dict[str, float]]:
    """Yields once it has compiled, and then each speed."""
    from jaxops.training.data import load

    trainer = Trainer(MODEL, batch_size, jax.devices()[:1], str(folder))
    trainer.compile()
    yield {}
    yield {"resident": trainer.images_per_second(RESIDENT_STEPS, fed=False)}
    for workers in counts:
        trainer.data = load(str(folder), augment=True, workers=workers)
        speed = trainer.images_per_second(TIMED * workers, warm_up=WARM_UP * workers)
        gc.collect()  # A cycle in grain keeps each worker's last batch in shared memory.
        yield {str(workers): speed}


def _timm(folder: Path, batch_size: int, counts: Sequence[int]) -> Iterator[dict[str, float]]:
    """The same crops. Bytes are pinned, uploaded and standardised on the GPU, as timm does."""
    import torch
    from torchvision import datasets, transforms

    crop = transforms.RandomResizedCrop(224, scale=(0.25, 1))
    transform = transforms.Compose([crop, transforms.RandomHorizontalFlip(), np.array])
    dataset = datasets.ImageFolder(folder / "train", transform)
    step, stream = timm_step(MODEL), torch.cuda.Stream()

    def uploaded(workers: int) -> Iterator[tuple[torch.Tensor, ...]]:
        sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**7)
        loader = torch.utils.data.DataLoader(
            dataset,
            batch_size,
            sampler=sampler,
            num_workers=workers,
            pin_memory=True,
            multiprocessing_context="fork",  # Torch's usual, although this process was spawned.
        )
        for batch in loader:
            with torch.cuda.stream(stream):
                batch = [tensor.cuda(non_blocking=True) for tensor in batch]
            torch.cuda.current_stream().wait_stream(stream)
            for tensor in batch:
                tensor.record_stream(torch.cuda.current_stream())
            images, labels = batch
            yield images.permute(0, 3, 1, 2).bfloat16().sub_(115).div_(58), labels

    def images_per_second(batches: Iterator, warm_up: int, steps: int) -> float:
        for count in (warm_up, steps):
            start = time.perf_counter()
            for batch in itertools.islice(batches, count):
                step(*batch)
            torch.cuda.synchronize()
        return steps * batch_size / (time.perf_counter() - start)

    resident = next(uploaded(1))
    step(*resident)
    yield {}
    yield {"resident": images_per_second(itertools.repeat(resident), WARM_UP, RESIDENT_STEPS)}
    for workers in counts:
        speed = images_per_second(uploaded(workers), WARM_UP * workers, TIMED * workers)
        yield {str(workers): speed}


_SIDES: dict[str, Callable[..., Iterator[dict[str, float]]]] = {"jaxops": _jaxops, "timm": _timm}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--workers", type=int, nargs="+", help="default: 3/4, 1 and 5/4 a core")
    options.add_argument("--repeats", type=int, default=3, help="timings of each, for a median")
    options.add_argument("--data", type=Path, help="with train/ and val/, of up to 1,000 classes")
    arguments = options.parse_args()
    batch_size, classes = (4, 4) if arguments.quick else (256, 1000)
    counts = arguments.workers or [max(1, (os.cpu_count() or 1) * n // 4) for n in (3, 4, 5)]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    turns = counts * arguments.repeats
    timings: dict[str, dict[str, list[float]]] = {name: {} for name in _SIDES}
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.data or write_folder(Path(scratch), classes)
        mean_bytes = np.mean([path.stat().st_size for path in folder.glob("train/*/*")])
        print(f"Files of {mean_bytes / 1000:.0f} kB on average", flush=True)
        sides = {name: Staged(side, folder, batch_size, turns) for name, side in _SIDES.items()}
        for compiled in [side.advance() for side in sides.values()]:
            compiled.result()
        for _, name in itertools.product(["resident", *turns], sides):  # Turns share drift.
            ((case, speed),) = sides[name].advance().result().items()
            timings[name].setdefault(case, []).append(speed)
            print(f"{name}, {case}: {speed:,.0f} images/s", flush=True)
        for side in sides.values():
            side.close()

    speeds = {
        name: {case: statistics.median(each) for case, each in cases.items()}
        for name, cases in timings.items()
    }
    best = {name: max(speeds[name][str(count)] for count in counts) for name in speeds}
    waiting = {name: 1 - best[name] / speeds[name]["resident"] for name in speeds}
    print("The GPU waits for", {name: f"{share:.0%}" for name, share in waiting.items()})
    figures = {"images_per_second": speeds, "gpu_waiting": waiting, "jpeg_bytes": mean_bytes}
    target = Target(f"{MODEL} from JPEGs / timm", best["jaxops"] / best["timm"], 1.1)
    report("train_folder", arguments.out, [target], figures | {"timings": timings})


if __name__ == "__main__":
    main()
