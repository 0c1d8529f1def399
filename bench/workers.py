"""Run jobs in two phases: all compile at once, in several processes; then each is measured alone."""

import contextlib
import multiprocessing
import os
import traceback
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any, Protocol

import torch
from tqdm import tqdm

Record = dict[str, Any]
_GPU_BYTES_A_WORKER = 5 << 30


class Job(Protocol):
    def prepare(self) -> None: ...

    def measure(self) -> list[Record]: ...


_jobs: dict[int, Job] = {}


def run_jobs(
    jobs: Sequence[Job], environment: dict[str, str] | None = None, processes: int | None = None
) -> list[Record]:
    """Every job's records. A job that fails gives one record with an `error`."""
    count = min(len(jobs), processes or len(os.sched_getaffinity(0)))
    if torch.cuda.is_available():
        count = max(1, min(count, torch.cuda.get_device_properties(0).total_memory // _GPU_BYTES_A_WORKER - 1))
    context, records = multiprocessing.get_context("spawn"), []
    with contextlib.ExitStack() as stack:
        # One executor a process, since a job must be measured where it was compiled.
        workers = [
            stack.enter_context(ProcessPoolExecutor(1, context, _start, (environment or {},))) for _ in range(count)
        ]
        busy: dict[Any, ProcessPoolExecutor] = {}
        owners, waiting = {}, list(enumerate(jobs))[::-1]
        with tqdm(total=len(jobs), desc="compile", mininterval=1) as bar:
            while waiting or busy:
                for worker in [worker for worker in workers if worker not in busy.values()][: len(waiting)]:
                    index, job = waiting.pop()
                    owners[index], busy[worker.submit(_prepare, index, job)] = worker, worker
                done = next(as_completed(busy))
                del busy[done]
                records += done.result()
                bar.update()
        for index in tqdm(range(len(jobs)), desc="measure", mininterval=1):
            records += owners[index].submit(_measure, index).result()
    return records


def _start(environment: dict[str, str]) -> None:
    os.environ.update(environment, TORCHINDUCTOR_COMPILE_THREADS="1")
    torch.set_num_threads(1)
    if torch.cuda.is_available():
        torch.cuda.set_stream(torch.cuda.Stream())  # graphs cannot capture the default stream


def _prepare(index: int, job: Job) -> list[Record]:
    def prepare() -> list[Record]:
        job.prepare()
        _jobs[index] = job
        return []

    return _guarded(job, prepare)


def _measure(index: int) -> list[Record]:
    job = _jobs.pop(index, None)
    return [] if job is None else _guarded(job, job.measure)


def _guarded(job: Job, phase: Any) -> list[Record]:
    try:
        return list(phase())
    except Exception as error:
        traceback.print_exc()
        return [{"kind": "failure", "job": repr(job), "error": repr(error)[:300]}]
    finally:
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
