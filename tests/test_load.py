"""Threads, forks and interrupts."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from helpers import realistic, same_fit
from sweep import library
from threadpoolctl import threadpool_info

import manyfit as mf
from manyfit._backends.threads import map_threaded


@pytest.fixture
def batch(rng):
    """Enough for several blocks. BLAS settings and the threads must be as before afterwards."""
    before = threadpool_info()
    yield realistic(rng, (60_000,), 20, 3)
    assert threadpool_info() == before
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("manyfit")]


def test_concurrent_calls(batch):
    expected = mf.ols(*batch)
    with ThreadPoolExecutor(4) as pool:
        for fit in pool.map(lambda _: mf.ols(*batch), range(8), timeout=120):
            same_fit(fit, expected, 1e-13)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_process_pools(batch, method, request):
    expected = mf.ols(*batch)
    context, kernels = multiprocessing.get_context(method), request.config.getoption("backend")
    with ProcessPoolExecutor(
        1, context, library, ["numba" if "numba" in kernels else "numpy"]
    ) as pool:
        same_fit(pool.submit(mf.ols, *batch).result(timeout=120), expected, 1e-13)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
def test_an_interrupt_in_a_large_batch(batch):
    # Four million fits, whose data takes no more memory.
    X, y = (np.broadcast_to(a[:, None], (60_000, 20_000, *a.shape[1:]))[:200] for a in batch)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            while True:
                mf.ols(X, y)
    finally:
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_threads_stop_at_their_next_block(error):
    started = []

    def work(item):
        started.append(item)
        if item == 3:
            raise error
        time.sleep(0.01)

    with mf.thread_limit(3), pytest.raises(error):
        map_threaded(work, range(300))
    assert len(started) < 150


def test_the_thread_limit(monkeypatch):
    def threads_used():
        return set(map_threaded(lambda _: threading.get_ident(), range(50)))

    with mf.thread_limit(1):
        assert threads_used() == {threading.get_ident()}
    monkeypatch.setitem(os.environ, "MANYFIT_THREADS", "1")
    assert threads_used() == {threading.get_ident()}
    monkeypatch.setitem(os.environ, "MANYFIT_THREADS", "many")
    with pytest.raises(ValueError, match="MANYFIT_THREADS"):
        threads_used()
