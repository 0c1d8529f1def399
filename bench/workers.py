"""Run jobs in two phases: all compile at once, in several processes; then each is measured alone."""

import contextlib
import math
import multiprocessing
import os
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, as_completed
from typing import Any, Protocol

import torch
from tqdm import tqdm

Record = dict[str, Any]
_GPU_BYTES_A_WORKER = 5 << 30
_COMPILE_SHARE = 0.55  # of a time limit


class Job(Protocol):
    def prepare(self) -> None: ...

    def measure(self) -> list[Record]: ...


_jobs: dict[int, Job] = {}


def run_jobs(
    jobs: Sequence[Job],
    environment: dict[str, str] | None = None,
    processes: int | None = None,
    seconds: float = math.inf,
) -> list[Record]:
    """Every job's records. A job that fails, or that there is no time for, gives one record with an `error`."""
    count = min(len(jobs), processes or len(os.sched_getaffinity(0)))
    if torch.cuda.is_available():
        count = max(1, min(count, torch.cuda.get_device_properties(0).total_memory // _GPU_BYTES_A_WORKER - 1))
    context, start, records = multiprocessing.get_context("spawn"), time.monotonic(), []
    with contextlib.ExitStack() as stack:
        # One executor a process, since a job must be measured where it was compiled.
        idle = [
            stack.enter_context(ProcessPoolExecutor(1, context, _start, (environment or {},))) for _ in range(count)
        ]
        busy: dict[Future[list[Record]], int] = {}
        owners: list[ProcessPoolExecutor] = []
        with tqdm(total=len(jobs), desc="compile", mininterval=1) as bar:
            while True:
                while idle and len(owners) < len(jobs) and time.monotonic() - start < _COMPILE_SHARE * seconds:
                    owners.append(idle.pop())
                    busy[_submitted(owners[-1], _prepare, len(owners) - 1, jobs[len(owners) - 1])] = len(owners) - 1
                if not busy:
                    break
                done = next(as_completed(busy))
                index = busy.pop(done)
                records += _guarded(jobs[index], done.result)
                idle += [] if done.exception() else [owners[index]]
                bar.update()
        for index, job in enumerate(tqdm(jobs, desc="measure", mininterval=1)):
            if index < len(owners) and time.monotonic() - start < seconds:
                records += _guarded(job, _submitted(owners[index], _measure, index).result)
            else:
                records.append(_failure(job, "not run: out of time or of workers"))
    return records


def _submitted(worker: ProcessPoolExecutor, *call: Any) -> Future[list[Record]]:
    try:
        return worker.submit(*call)
    except BrokenExecutor as error:  # its process has crashed, which should not cost the others' results
        failed: Future[list[Record]] = Future()
        failed.set_exception(error)
        return failed


def _failure(job: Job, error: str) -> Record:
    return {"kind": "failure", "job": repr(job), "error": error[:300]}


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
        return [_failure(job, repr(error))]
    finally:
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
