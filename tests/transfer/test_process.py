"""Transfers in a whole process: forks, threads, other libraries, and its exit."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("link", "copies"), [("emulated", 60), pytest.param("gpu", 1500, marks=pytest.mark.gpu)]
)
def test_soak_has_no_wrong_bit_no_crash_and_flat_memory(link, copies):
    pytest.importorskip("torch")
    path = os.pathsep.join([str(HERE.parent), *sys.path])
    process = subprocess.run(
        [sys.executable, HERE / "soak.py", link, str(copies)],
        env=os.environ
        | {"JAX_PLATFORMS": "cuda,cpu" if link == "gpu" else "cpu", "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=280,
    )
    print(process.stdout)
    assert process.returncode == 0, process.stderr
    assert process.stdout.endswith(f"at exit: {2**22}\n")
    assert "Traceback" not in process.stderr


ABANDON_A_TASK = """
import threading, time
from jaxops._transfer import threads

threads.THREADS, started = 2, threading.Event()
threads.TaskGroup([lambda: [started.set(), time.sleep(1), print("over")]], caller_is_busy=True)
started.wait()
"""


def test_exit_waits_for_a_task_that_ctrl_c_left_running():
    assert subprocess.check_output([sys.executable, "-c", ABANDON_A_TASK], timeout=60) == b"over\n"
