"""The notebooks run, every cell twice, and are stored ready to read."""

import copy
import os
import re
from pathlib import Path

import matplotlib.font_manager  # noqa: F401  Builds its cache, which a kernel would announce.
import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
ABSOLUTE_PATH = re.compile(r"(?<![\w.*<)\]/])/[\w.-]+/[\w.-]+|\b[A-Z]:\\")

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def outputs(notebook):
    return [output for cell in code_cells(notebook) for output in cell.outputs]


def complaints(notebook):
    return [o for o in outputs(notebook) if o.output_type == "error" or o.get("name") == "stderr"]


def has_plot(notebook):
    return any("image/png" in output.get("data", {}) for output in outputs(notebook))


def test_the_notebooks_are_found():
    assert len(NOTEBOOKS) >= 3


@each_notebook
def test_a_notebook_runs_with_every_cell_run_twice(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells = [copy.deepcopy(cell) for cell in code_cells(notebook) for _ in range(2)]
    # A notebook must set up its own devices, and a reader's kernel plots inline.
    env = {k: v for k, v in os.environ.items() if k not in ("XLA_FLAGS", "MPLBACKEND")}
    env |= {"JAX_PLATFORMS": "cpu", "IPYTHONDIR": str(tmp_path)}
    # With no folder of kernels to search, "python3" is this interpreter.
    manager = AsyncKernelManager(
        kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[])
    )

    NotebookClient(notebook, km=manager).execute(cwd=tmp_path, env=env, cleanup_kc=True)

    assert not complaints(notebook)
    assert has_plot(notebook)


@each_notebook
def test_a_notebook_is_stored_with_the_outputs_of_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert not complaints(notebook)
    assert has_plot(notebook)
    assert path.stat().st_size < 300_000


@each_notebook
def test_a_stored_notebook_holds_no_absolute_path(path):
    notebook = nbformat.read(path, as_version=4)
    for output in outputs(notebook):
        output.get("data", {}).pop("image/png", None)  # Base64 is full of slashes.
    assert not ABSOLUTE_PATH.findall(nbformat.writes(notebook).replace("\\n", "\n"))
