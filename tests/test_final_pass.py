"""Rows may be projected while the fit goes on. How many are must change nothing."""

import threading
import time
from contextlib import contextmanager
from itertools import islice

import numpy as np
import pytest
import torch
from scipy import sparse
from support import cells, mapped, quick

from adae import _runtime
from adae._data import rows
from adae._model import final_pass


@pytest.fixture
def two_threads():
    n_threads = torch.get_num_threads()
    torch.set_num_threads(2)
    with _runtime.own_state():
        yield
    torch.set_num_threads(n_threads)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_the_embedding_is_the_same_after_any_head_start(form, monkeypatch):
    adata, n_taken, embeddings = cells(), [], []
    adata.X = form(adata.X)
    monkeypatch.setattr(rows, "BLOCK_ROWS", 100)
    for n_blocks in (0, 4, 20):

        @contextmanager
        def some_steps(steps, n_blocks=n_blocks):
            with monkeypatch.context() as alone:
                alone.setattr(rows, "in_parallel", map)
                n_taken.append(len(list(islice(steps, n_blocks))))
            yield

        monkeypatch.setattr(final_pass, "on_spare_thread", some_steps)
        embeddings.append(quick(adata))
    assert n_taken == [0, 4, 9]
    np.testing.assert_array_equal(embeddings[0], embeddings[1])
    np.testing.assert_array_equal(embeddings[0], embeddings[2])
    np.testing.assert_allclose(mapped(adata.copy(), adata), embeddings[0], atol=1e-4)


def test_guided_features_as_wide_as_the_requested_embedding():
    adata = cells(n_genes=16)
    embedding = quick(adata, label="label", n_latent=32, regime="cells")
    np.testing.assert_allclose(mapped(adata.copy(), adata), embedding, atol=1e-4)


def test_an_interrupt_stops_the_spare_thread(two_threads):
    has_begun, taken = threading.Event(), []

    def steps():
        for step in range(1000):
            has_begun.set()
            time.sleep(0.01)
            yield taken.append(step)

    def interrupted():
        with _runtime.on_spare_thread(steps()):
            assert has_begun.wait(60)
            raise KeyboardInterrupt

    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert 0 < len(taken) < 1000
    assert set(threading.enumerate()) <= before
