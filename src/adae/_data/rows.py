"""Any matrix as blocks of rows. The only place that knows the kinds of matrix."""

import copy
import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pandas as pd
from scipy import sparse

from adae._runtime import advance, in_parallel

#: Float32 rows, dense or CSR. A block may share memory with the user's matrix: never write to one.
Block: TypeAlias = Any
#: A block's start and stop, the rows chosen in it, and its parts of the aligned arrays.
Job: TypeAlias = tuple[int, int, np.ndarray | None, list]
T = TypeVar("T")

BLOCK_ROWS = 4096
BLOCK_VALUES = 2**22
# CSC on disk is read whole for every band of rows, so its bands are this many blocks tall.
CSC_BAND_BLOCKS = 8
# Dask results arrive in waves of this many rows, so that they never pile up beside the output.
DASK_WAVE_ROWS = 2**21


class Rows:
    """A dense, sparse, backed, zarr or Dask matrix, read a bounded block at a time."""

    def __init__(self, matrix: Any) -> None:
        if isinstance(matrix, pd.DataFrame):
            matrix = matrix.to_numpy(np.float32, na_value=np.nan)
        elif sparse.issparse(matrix):
            matrix = matrix.tocsr()
        if len(matrix.shape) != 2 or np.dtype(matrix.dtype).kind not in "biuf":
            raise ValueError(
                f"The input must be a matrix of real numbers, not {matrix.dtype} of shape {matrix.shape}."
            )
        self._matrix = matrix
        self.is_distributed = hasattr(matrix, "to_delayed")
        self.is_in_memory = isinstance(matrix, np.ndarray) or sparse.issparse(matrix)
        self.is_sparse = hasattr(getattr(matrix, "_meta", matrix), "format")
        self.n_rows, self.n_columns = (int(size) for size in matrix.shape)
        if not self.n_rows or not self.n_columns:
            raise ValueError(
                f"The input is empty: {self.n_rows} rows and {self.n_columns} genes. "
                "Check the filters applied before this call."
            )

    def apply(
        self, function: Callable[..., T], *aligned: Any, subset: np.ndarray | None = None
    ) -> Iterator[T]:
        """`function(block, *parts of aligned)` for each block in order, on the workers under Dask.

        `subset` holds sorted row numbers. `aligned` arrays have a row for each row that is read.
        """
        return (self._apply_dask if self.is_distributed else self._apply_local)(function, aligned, subset)

    def map(self, function: Callable[..., Any], *aligned: Any, subset: np.ndarray | None = None) -> Any:
        """The results of `apply`, which have a row per row, in one array; or in one each, for tuples."""
        results, start, n_rows = list[np.ndarray](), 0, self.n_rows if subset is None else len(subset)
        for found in self.apply(function, *aligned, subset=subset):
            parts = found if isinstance(found, tuple) else (found,)
            results = results or [np.empty((n_rows, *part.shape[1:]), part.dtype) for part in parts]
            for result, part in zip(results, parts, strict=True):
                result[start : start + len(part)] = part
            start += len(part)
        return tuple(results) if isinstance(found, tuple) else results[0]

    def take(self, subset: np.ndarray | None = None) -> Block:
        """The chosen rows in memory."""
        return stack(list(self.apply(lambda block: block, subset=subset)))

    def _apply_local(self, function: Callable, aligned: tuple, subset: np.ndarray | None) -> Iterator:
        def run(job: Job) -> Any:
            start, stop, chosen, parts = job
            if chosen is not None and len(chosen) < stop - start and self.is_in_memory:
                return _run(function, self._matrix[start + chosen], None, parts)
            return _run(function, self._read(start, stop), chosen, parts)

        height = self._block_rows()
        starts = list(range(0, self.n_rows, height))
        if self.is_in_memory and subset is not None:
            starts = subset[::height].tolist()
        jobs = _jobs([*starts, self.n_rows], aligned, subset)
        for result in in_parallel(run, jobs):
            advance(1 / len(jobs))
            yield result

    def _apply_dask(self, function: Callable, aligned: tuple, subset: np.ndarray | None) -> Iterator:
        import dask

        matrix = self._matrix.rechunk({1: -1})
        bounds = np.cumsum([0, *matrix.chunks[0]]).tolist()
        chunks = dict(zip(pairwise(bounds), matrix.to_delayed().ravel(), strict=True))
        # One node of the graph, so that the model inside `function` travels once per worker.
        shared = dask.delayed(_Opaque(function), traverse=False)
        waves: dict[int, list] = {}
        for start, stop, chosen, parts in _jobs(bounds, aligned, subset):
            task = dask.delayed(_run_chunk)(shared, chunks[start, stop], _Opaque((chosen, parts)))
            waves.setdefault(start // DASK_WAVE_ROWS, []).append(task)
        for tasks in waves.values():
            for results in dask.compute(*tasks):
                yield from results
            advance(1 / len(waves))

    def _block_rows(self) -> int:
        matrix, layout = self._matrix, getattr(self._matrix, "format", None)
        if layout is None:
            stored = self.n_rows * self.n_columns
        else:
            stored = matrix.nnz if sparse.issparse(matrix) else matrix.group["data"].shape[0]
        height = int(np.clip(BLOCK_VALUES * self.n_rows // max(stored, 1), 1, BLOCK_ROWS))
        return height * CSC_BAND_BLOCKS if layout == "csc" else height

    def _read(self, start: int, stop: int) -> Any:
        matrix = self._matrix
        if sparse.issparse(matrix):
            first, last = matrix.indptr[start], matrix.indptr[stop]
            starts = matrix.indptr[start : stop + 1] - first
            return _csr(matrix.data[first:last], matrix.indices[first:last], starts, self.n_columns)
        if getattr(matrix, "format", None) == "csc":
            width = max(1, BLOCK_VALUES * 16 // self.n_rows)
            bands = [matrix[:, j : j + width][start:stop] for j in range(0, self.n_columns, width)]
            return sparse.hstack(bands)
        return matrix[start:stop]


class _Opaque:
    """Keeps Dask from searching a value for tasks."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _jobs(bounds: list[int], aligned: tuple, subset: np.ndarray | None) -> list[Job]:
    """A job for each block that has rows to read."""
    places, jobs = bounds if subset is None else np.searchsorted(subset, bounds).tolist(), []
    for (start, stop), (first, last) in zip(pairwise(bounds), pairwise(places), strict=True):
        if last > first:
            chosen = None if subset is None else subset[first:last] - start
            jobs.append((start, stop, chosen, [values[first:last] for values in aligned]))
    return jobs


def _run(function: Callable[..., T], raw: Any, chosen: np.ndarray | None, parts: list) -> T:
    if sparse.issparse(raw):
        block = raw if isinstance(raw, sparse.csr_array) else sparse.csr_array(raw.tocsr())
        if block.dtype != np.float32:
            block = with_values(block, block.data.astype(np.float32))
        block = block if chosen is None or len(chosen) == block.shape[0] else block[chosen]
        if not block.has_canonical_format:
            block = block.copy()
            block.sum_duplicates()
    else:
        block = np.asarray(raw if chosen is None else raw[chosen], np.float32, order="C")
    return function(block, *parts)


def _run_chunk(function: _Opaque, chunk: Any, job: _Opaque) -> list:
    chosen, parts = job.value
    return list(Rows(chunk).apply(function.value, *parts, subset=chosen))


def _csr(values: np.ndarray, columns: np.ndarray, starts: np.ndarray, width: int) -> sparse.csr_array:
    """Slicing a matrix, and the constructor too, would copy these arrays."""
    block = sparse.csr_array((len(starts) - 1, width), dtype=values.dtype)
    block.data, block.indices, block.indptr = values, columns, starts
    return block


def stack(blocks: list[Block]) -> Block:
    n_sparse = sum(block.shape[0] for block in blocks if sparse.issparse(block))
    if 2 * n_sparse > sum(block.shape[0] for block in blocks):
        return sparse.vstack([sparse.csr_array(block) for block in blocks], format="csr")
    return np.concatenate([dense(block) for block in blocks])


def dense(block: Block) -> np.ndarray:
    return block.toarray() if sparse.issparse(block) else block


def stored_values(block: Block) -> np.ndarray:
    """Every value of a dense block; of a sparse one, all but the implicit zeros."""
    return block.data if sparse.issparse(block) else block


def with_values(block: Block, values: np.ndarray) -> Block:
    """A block of the same pattern with other `stored_values`."""
    if not sparse.issparse(block):
        return values
    other = copy.copy(block)
    other.data = values
    return other


def per_value(block: Block, by_row: np.ndarray) -> np.ndarray:
    """A number for each row, shaped to go with the block's `stored_values`."""
    by_row = by_row.astype(np.float32)
    if not np.ptp(by_row):
        return by_row[0]
    return np.repeat(by_row, np.diff(block.indptr)) if sparse.issparse(block) else by_row[:, None]


def logged(block: Block, factors: np.ndarray, *, overwrite: bool = False) -> Block:
    """`log1p` of each row times its factor. NumPy's own `log1p` and `expm1` take seven times as long."""
    values = stored_values(block)
    values = np.multiply(values, per_value(block, factors), out=values if overwrite else None)
    values += 1
    return with_values(block, np.log(values, out=values))


def unlogged(block: Block, bases: np.ndarray | float = math.e) -> Block:
    values = stored_values(block)
    if np.any(bases != math.e):
        values = values * per_value(block, np.log(np.atleast_1d(bases)))
    values = np.exp(values)
    values -= 1
    return with_values(block, values)


def filled(block: Block, by_gene: np.ndarray | None = None) -> Block:
    """The block with each NaN replaced by its gene's value: by default, the gene's mean."""
    values = stored_values(block)
    if not np.isnan(values.min(initial=0)):
        return block
    by_gene = gene_means(block) if by_gene is None else by_gene
    fill = by_gene[block.indices] if sparse.issparse(block) else by_gene
    return with_values(block, np.where(np.isnan(values), fill, values))


def gene_means(block: Block) -> np.ndarray:
    """Each gene's mean over the values that are not NaN, or 0 where there is none."""
    values, n_known = stored_values(block), block.shape[0]
    if np.isnan(values.min(initial=0)):
        n_known = np.maximum(n_known - with_values(block, np.isnan(values)).sum(axis=0), 1)
        block = with_values(block, np.nan_to_num(values))
    sums = block.sum(axis=0) if sparse.issparse(block) else block.sum(axis=0, dtype=np.float64)
    return (sums / n_known).astype(np.result_type(values, np.float32))


def row_totals(block: Block) -> np.ndarray:
    """Each row's sum over the values that are not NaN."""
    totals = block.sum(axis=1)
    if np.isnan(totals).any():
        return filled(block, np.zeros(block.shape[1], np.float32)).sum(axis=1)
    return totals


def compact(block: Block) -> Block:
    """CSR if mostly zeros, otherwise dense, so that a result never depends on how rows were stored."""
    n_values = np.count_nonzero(stored_values(block) != 0)  # a mask is counted three times as fast
    if n_values >= 0.5 * np.prod(block.shape):
        return dense(block)
    block = sparse.csr_array(block, copy=n_values < stored_values(block).size)
    if n_values < block.nnz:
        block.eliminate_zeros()
    return block
