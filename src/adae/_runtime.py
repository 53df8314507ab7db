"""Devices, threads and the progress bar of one call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import takewhile
from threading import Event
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from threadpoolctl import ThreadpoolController
from tqdm.auto import tqdm

from adae._common import logger, option

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "str | torch.device | None"
Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 8

_n_threads: ContextVar[int] = ContextVar("n_threads", default=1)
_bar: ContextVar[tqdm | None] = ContextVar("bar", default=None)
# Finding the loaded libraries takes longer than mapping one sample.
_thread_pools = cache(ThreadpoolController)


def choose_device(device: Device) -> torch.device:
    """The named device; by default CUDA, if it can run the kernels that a fit needs."""
    import torch

    if device is None and not torch.cuda.is_available():
        return torch.device("cpu")
    try:
        chosen = torch.device(device or "cuda")
        if chosen.type != "cpu":
            table, places = torch.ones(2, 2, dtype=torch.float32).to(chosen), torch.tensor([[0]]).to(chosen)
            torch.nn.functional.embedding_bag(places, table @ table, mode="sum").cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0][:200]
        if device is not None:
            raise ValueError(
                f"{option('device', device)} is not available ({cause}). Use cpu, cuda, cuda:N or mps."
            ) from error
        logger.warning("The GPU cannot run this build of torch (%s), so the CPU is used.", cause)
        return torch.device("cpu")
    return chosen


@contextmanager
def own_state() -> Iterator[None]:
    """One thread per operation, gradients on and autocast off, whatever the caller has set.

    The operations are too small to share between threads, which work on separate blocks instead. So the
    result does not depend on their number.
    """
    import torch

    n_threads = torch.get_num_threads()
    token = _n_threads.set(max(min(n_threads, MAX_THREADS), _n_threads.get()))
    try:
        with _thread_pools().limit(limits=1), torch.inference_mode(False), torch.enable_grad():
            torch.set_num_threads(1)
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                yield
    finally:
        torch.set_num_threads(n_threads)
        _n_threads.reset(token)


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """The results in order, on the threads that `own_state` found."""
    if min(_n_threads.get(), len(items)) <= 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(_n_threads.get()) as pool:
        yield from pool.map(function, items)


@contextmanager
def on_spare_thread(steps: Iterator[None]) -> Iterator[None]:
    """Takes as many of the `steps` as there is time for, if `own_state` found a thread to spare.

    The caller takes the others itself. A step that fails is one of those, so its error is not lost.
    """
    is_over = Event()
    with ThreadPoolExecutor(1) as pool:
        if _n_threads.get() > 1:
            pool.submit(list, takewhile(lambda _: not is_over.is_set(), steps))
        try:
            yield
        finally:
            is_over.set()


@contextmanager
def progress_bar(n_parts: int, *, show: bool) -> Iterator[None]:
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}"
    with tqdm(total=n_parts, desc="adae", bar_format=layout, disable=not show) as bar:
        token = _bar.set(bar)
        try:
            yield
            advance(n_parts)
        finally:
            _bar.reset(token)


def advance(share: float) -> None:
    """Move the bar by this share of one part: a pass over the rows, the linear stages, or the training."""
    if (bar := _bar.get()) is not None:
        bar.update(min(share, bar.total - bar.n))
