"""A GPU's link, real or emulated on a CPU device, so that CI runs the staging logic too."""

import ctypes
import gc
import os
import time
import weakref

import jax
import numpy as np
import pytest

import jaxops
from jaxops._jax import pinned_arrays
from jaxops._jax.garbage import drop_finished_references
from jaxops._text.warn import warn_once
from jaxops._transfer import cuda, pool
from jaxops._transfer.pool import POOL
from jaxops._transfer.programs import PROGRAMS


class EmulatedDriver:
    """Keeps the driver's books, and reads "device" memory with memmove."""

    def __init__(self):
        self.locked = {}
        self.status = 0

    def cuMemHostRegister_v2(self, address, nbytes, flags):
        if not self.status:
            self.locked[address] = nbytes
        return self.status

    def cuMemHostUnregister(self, address):
        del self.locked[address]

    def cuMemcpyDtoHAsync_v2(self, target, source, nbytes, stream):
        ctypes.memmove(target, source, nbytes)

    def __getattr__(self, name):
        return lambda *arguments: 0


class MisalignedSlab(pool._Slab):
    """The CPU back end adopts aligned memory for good. This it copies later, as a GPU would."""

    def __init__(self, nbytes, device):
        super().__init__(nbytes + 1, device)
        self.nbytes, self._memory = nbytes, self._memory[1:]


def adopt_on_cpu(export):
    """The CPU back end adopts aligned memory by itself, and holds it by a Python reference."""
    device = jax.devices("cpu")[export.__dlpack_device__()[1]]
    pinned = jax.sharding.make_single_device_sharding(device, memory_kind="pinned_host")
    memory = export.memory.reshape(-1).view(np.uint8)
    lent = np.frombuffer(memory.data, np.uint8)
    weakref.finalize(lent, export.end_if_unused)
    export.end_if_unused = lambda: None
    with jax.enable_x64(True):
        return jax.device_put(lent.view(export.memory.dtype).reshape(export.memory.shape), pinned)


def reset():
    finish_compiles()
    PROGRAMS.__init__()
    warn_once.cache_clear()
    jaxops.release_pinned()
    jaxops.set_pinned_limit(0)
    jaxops.set_pinned_limit(pool.DEFAULT_LIMIT)


def finish_compiles():
    if PROGRAMS._compiler:
        PROGRAMS._compiler.join()


def wait_until_idle():
    """XLA lets go of a source a moment after the result is ready."""
    for _ in range(500):
        drop_finished_references()
        if all(slab.idle() for slab in POOL._slabs):
            return
        time.sleep(0.01)
    pytest.fail("a staging buffer is still leased")


def emulate(patch=setattr):
    """Make every CPU device look like an NVIDIA GPU."""
    driver, process = EmulatedDriver(), os.getpid()
    patch(cuda, "_driver", lambda: (driver, process))
    patch(cuda, "_primary_context", lambda ordinal: None)
    patch(cuda, "is_cuda", lambda device: True)
    patch(pool, "_Slab", MisalignedSlab)
    patch(pinned_arrays, "adopt", adopt_on_cpu)
    return driver


@pytest.fixture
def driver(monkeypatch):
    reset()
    driver = emulate(monkeypatch.setattr)
    yield driver
    reset()
    if driver.locked:  # Pinned arrays in cycles, whose memory a later test must not be given.
        gc.collect()
        jaxops.release_pinned()


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def link(request):
    """The device at the far end of a link, with an empty pool and no compiled programs."""
    if request.param == "emulated":
        request.getfixturevalue("driver")
    reset()
    yield jax.devices("gpu" if request.param == "gpu" else "cpu")[0]
    reset()
