"""Run jobs in order, a wave at a time: a wave compiles at once, in several processes; then each is measured alone."""

import contextlib
import gc
import itertools
import math
import multiprocessing
import os
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import torch
from tqdm import tqdm

Record = dict[str, Any]
NOT_RUN = "not run: out of time"
_CONTEXT_BYTES = 600 << 20  # of GPU memory, for each process
_COMPILE_SHARE = 0.7  # of the time left, so that one slow job cannot keep its wave from being measured


class Job(ABC):
    is_isolated = False  # in a process that runs no other job
    gpu_bytes = 0  # about its peak

    @abstractmethod
    def prepare(self) -> None: ...

    @abstractmethod
    def measure(self) -> list[Record]: ...


def run_jobs(
    jobs: Sequence[Job],
    environment: dict[str, str] | None = None,
    processes: int | None = None,
    seconds: float = math.inf,
    arrived: Callable[[list[Record]], None] = lambda found: None,
) -> list[Record]:
    """Every job's records, which `arrived` gets as soon as they exist, marked with their `job`.

    A job that fails, or that there is no time for, gives one record with an `error`.
    """
    count = processes or len(os.sched_getaffinity(0))
    room = math.inf
    if torch.cuda.is_available():
        total = torch.cuda.get_device_properties(0).total_memory
        count = max(1, min(count, total // 4 // _CONTEXT_BYTES))
        room = total - count * _CONTEXT_BYTES
    workers, deadline = [_Worker(environment or {}) for _ in range(count)], time.monotonic() + seconds
    records, done = [], 0
    try:
        with tqdm(total=len(jobs), mininterval=1) as bar:
            while done < len(jobs) and time.monotonic() < deadline:
                wave = _fitting(jobs[done : done + count], room)
                for job, found in _run_wave(list(zip(workers, wave, strict=False)), deadline):
                    records += found
                    arrived([{**record, "job": repr(job)} for record in found])
                    bar.update()
                done += len(wave)
    finally:
        for worker in workers:
            worker.kill()
    arrived(not_run := [_failure(job, NOT_RUN) for job in jobs[done:]])
    return records + not_run


def _fitting(jobs: Sequence[Job], gpu_bytes: float) -> Sequence[Job]:
    """The first job, and as many more as fit beside it."""
    needs = itertools.accumulate(job.gpu_bytes for job in jobs)
    return jobs[: max(1, sum(need <= gpu_bytes for need in needs))]


def _run_wave(wave: Sequence[tuple["_Worker", Job]], deadline: float) -> Iterator[tuple[Job, list[Record]]]:
    now = time.monotonic()
    compiled_by = now + _COMPILE_SHARE * (deadline - now)
    for worker, job in wave:
        if job.is_isolated:
            worker.kill()
        worker.send(job)
    failures = [worker.receive(job, compiled_by) for worker, job in wave]
    for (worker, job), failure in zip(wave, failures, strict=True):
        if not failure:
            worker.send(None)
        yield job, failure or worker.receive(job, deadline)
        if job.is_isolated:
            worker.kill()


class _Worker:
    """A process that prepares the job that it is sent, and measures it when sent None. It is restarted if it dies."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self.process: Any = None

    def send(self, job: Job | None) -> None:
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs,))
            with mock.patch.dict(os.environ, self.environment, TORCHINDUCTOR_COMPILE_THREADS="1"):
                self.process.start()
            theirs.close()
        with contextlib.suppress(ConnectionError):  # `receive` reports it
            self.pipe.send(job)

    def receive(self, job: Job, deadline: float) -> list[Record]:
        try:
            if self.pipe.poll(None if deadline == math.inf else max(0, deadline - time.monotonic())):
                records, usable = self.pipe.recv()
            else:
                records, usable = [_failure(job, NOT_RUN)], False
        except (EOFError, ConnectionError):
            records, usable = [_failure(job, "its process crashed")], False
        if not usable:
            self.kill()
        return list(records)

    def kill(self) -> None:
        """Without waiting: an orderly exit takes seconds a process, and a worker has nothing to save."""
        if self.process is not None:
            self.process.kill()
            self.process = None


def _failure(job: Job, error: str) -> Record:
    return {"kind": "failure", "job": repr(job), "error": error[:300]}


def _serve(pipe: Connection) -> None:
    torch.set_num_threads(1)
    if torch.cuda.is_available():
        torch.cuda.set_stream(torch.cuda.Stream())  # graphs cannot capture the default stream
    job: Any = None
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has gone
        while True:
            sent = pipe.recv()
            job = sent or job
            try:
                records = (job.prepare() if sent else job.measure()) or []
            except Exception as error:
                traceback.print_exc()
                records = [_failure(job, repr(error))]
            if not (usable := _released_gpu()) and sent and not records:
                records = [_failure(job, "it left the GPU in an error state")]
            pipe.send((records, usable))


def _released_gpu() -> bool:
    """False after a fault, which would fail every later CUDA call of this process."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            gc.collect()
            torch.cuda.empty_cache()
    except RuntimeError:
        traceback.print_exc()
        return False
    return True
