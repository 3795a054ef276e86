"""What `import jaxops` adds to importing jax and optax, with bytecode cached as pip leaves it."""

import os
import subprocess
import sys
import tempfile

from ._harness import Target, medians, parser, report

SCRIPT = """
import time, jax, optax
start = time.perf_counter()
import jaxops
print(time.perf_counter() - start)
"""


def main() -> None:
    options = parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}

        def trial() -> float:
            return 1e3 * float(subprocess.check_output([sys.executable, "-c", SCRIPT], env=env))

        figures = medians({"ms": trial}, repeats=1 if options.quick else 9)
    target = Target("import jaxops", figures["ms"], 100, "ms", at_most=True)
    report("imports", options.out, [target], figures)


if __name__ == "__main__":
    main()
