"""Write a tiny run to an empty folder, and keep one checkpoint of it: `make.py FOLDER`."""

import contextlib
import shutil
import sys
from pathlib import Path

import numpy as np

from jaxops.training.loop import train
from jaxops.training.models import MODELS, Architecture
from jaxops.training.settings import Settings

MODELS["tiny"] = Architecture((1,), stem=4, width=8, features=16, groups=2, squeeze=True)
SETTINGS = Settings(
    data="images.npz",
    model="tiny",
    steps=10,
    batch_size=8,
    learning_rate=0.01,
    seed=5,
    stepsize=3,
    scale=0.5,
    upper_bound_iter=8,
)

with contextlib.chdir(sys.argv[1]):  # So that the data's path is relative.
    x = np.random.default_rng(0).integers(0, 256, (18, 6, 4), np.uint8)
    y = np.arange(18, dtype=np.uint8) % 3
    np.savez("images.npz", x_train=x[:13], y_train=y[:13], x_test=x[13:], y_test=y[13:])
    train(SETTINGS, Path(), checkpoint_every=4)
    for step in (8, 10):
        shutil.rmtree(f"checkpoints/{step}")
    for name in ("plot.png", "summary.json"):
        Path(name).unlink()
    for path in Path().rglob("commit_success.txt"):
        path.write_text("")  # Orbax notes the absolute path in these, and never reads it.
