"""The entry point of `jaxops-train`."""

import importlib.util
import sys

_TRAIN_EXTRA = ("flax", "matplotlib", "orbax", "sklearn", "typer")


def main() -> None:
    if missing := [name for name in _TRAIN_EXTRA if importlib.util.find_spec(name) is None]:
        sys.exit(
            f"jaxops-train needs {', '.join(missing)}. "
            'Install the train extra: pip install "jaxops[train]"'
        )
    from .cli import app

    app(prog_name="jaxops-train")


if __name__ == "__main__":
    main()
