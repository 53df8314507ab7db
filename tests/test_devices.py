"""The caller's torch state does not matter, and every tensor meets others of its own device only."""

import numpy as np
import pytest
import torch
from support import cells, cohort, quick
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

import adae


class Remote(torch.Tensor):
    """A CPU tensor that claims to be on a GPU."""


class FakeGpu(TorchFunctionMode):
    """Like a real device, it refuses mixed tensors, NumPy views and, as MPS does, float64."""

    n_calls = 0

    def __torch_function__(self, function, _, arguments=(), options=None):
        options, name = options or {}, getattr(function, "__name__", "")
        is_remote = bool(arguments) and isinstance(arguments[0], Remote)
        with torch._C.DisableTorchFunctionSubclass():
            if name == "__get__" and is_remote and function.__self__ is torch.Tensor.device:
                return torch.device("cuda")
            if name == "cpu" or (name == "to" and isinstance(arguments[1], torch.device)):
                return arguments[0].as_subclass(
                    Remote if name == "to" and arguments[1].type == "cuda" else torch.Tensor
                )
            tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
            if not any(isinstance(tensor, Remote) for tensor in tensors):
                return function(*arguments, **options)
            self.n_calls += 1
            assert name not in ("numpy", "__array__"), "a GPU tensor has no NumPy view"
            assert all(isinstance(t, Remote) or not t.dim() for t in tensors), f"{name} mixes devices"
            assert all(tensor.dtype != torch.float64 for tensor in tensors), f"{name} has float64"
            return tree_map(_as_remote, function(*arguments, **options))


def _as_remote(value):
    if isinstance(value, torch.Tensor):
        value.__class__ = Remote
    return value


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (cells, {"confounder": ["batch", "age"], "label": "label", "dropout": 0.1, "variational": True}),
        (cohort, {"confounder": ["batch", "age"], "protect": "label"}),
        (cohort, {"preset": "paper", "n_latent": 4}),
        (cohort, {"method": "metcc", "label": "label"}),
    ],
)
def test_a_fit_and_a_mapping_keep_to_their_device(make, options):
    adata = make(200, 40)
    adata.obs["age"] = np.linspace(20, 80, 200)
    expected, query = quick(adata.copy(), device="cpu", **options), adata.copy()
    query.obs["batch"] = "new"
    with FakeGpu() as gpu:
        embedding = quick(adata, device="cuda", **options)
        n_calls = gpu.n_calls
        adae.tl.transform(query, adata, device="cuda")
    assert gpu.n_calls > n_calls > 100
    np.testing.assert_allclose(embedding, expected, atol=1e-3)


def test_a_gpu_without_our_kernels_costs_one_message(monkeypatch, caplog):
    class BrokenGpu(TorchFunctionMode):
        def __torch_function__(self, function, _, arguments=(), options=None):
            if any(isinstance(argument, torch.device) and argument.type == "cuda" for argument in arguments):
                raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
            return function(*arguments, **options or {})

    expected = quick(cohort(), device="cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with BrokenGpu():
        np.testing.assert_array_equal(quick(cohort()), expected)
    assert caplog.text.count("no kernel image") == 1


@pytest.mark.parametrize("make", [cells, cohort])
def test_default_dtype_autocast_and_threads_change_nothing(make):
    expected, n_threads = quick(make()), torch.get_num_threads()
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(3)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            np.testing.assert_array_equal(quick(make()), expected)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(n_threads)
