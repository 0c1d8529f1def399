"""The state of running threads, one NumPy element for each: registers, parameters, and shared and local memory."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .errors import Fault, Unsupported
from .memory import GlobalMemory
from .parse import Function, Module
from .values import Array

ALL = slice(None)
Handlers = dict[str, Callable[..., None]]  # by an instruction's name; each takes a frame, modifiers and operands
Params = dict[str, dict[int, Array]]  # by name and then by place, in words of 8 bytes

_PARAM_SPACING = 1 << 16  # between the made-up addresses of parameters


def _aligned(size: int) -> int:
    return -(-size // 16) * 16


class Batch:
    """Thread blocks that run together. Their shared and local memory starts as NaN."""

    def __init__(
        self, module: Module, grid: tuple[int, int, int], blocks: Array, shared_bytes: int, memory: GlobalMemory
    ) -> None:
        self.module, self.memory = module, memory
        self.size = len(blocks) * module.threads
        self.thread = np.arange(self.size)
        self.shared_bytes = _aligned(shared_bytes)
        self.shared = np.full(len(blocks) * self.shared_bytes, 0xFF, np.uint8)
        self.local_bytes = sum(_aligned(function.local_bytes) for function in module.functions.values())
        self.local = np.full(self.size * self.local_bytes, 0xFF, np.uint8)
        block, tid = blocks.repeat(module.threads), self.thread % module.threads
        ids = (block % grid[0], block // grid[0] % grid[1], block // (grid[0] * grid[1]))
        self.named: dict[str, Any] = {"%tid.x": tid, "%laneid": tid % 32, "%warpid": tid // 32}
        self.named |= {"%ntid.x": module.threads, "global_smem": 0}
        for axis, index, count in zip("xyz", ids, grid, strict=True):
            self.named |= {f"%ctaid.{axis}": index, f"%nctaid.{axis}": count}
        self.named |= {name: table.ctypes.data for name, table in module.tables.items()}


class Frame:
    """One function call. Reads and writes are those of the `count` threads that `active` selects."""

    def __init__(self, batch: Batch, function: Function, params: Params, caller: "Frame | None" = None) -> None:
        self.batch, self.function, self.params = batch, function, params
        self.registers: dict[str, Array] = {}
        self.carry = np.zeros(batch.size, bool)
        self.local_start: int = caller.local_start + _aligned(caller.function.local_bytes) if caller else 0
        self.active: Any = ALL
        self.count = batch.size

    def select(self, threads: Array, guard: str | None) -> None:
        if guard:
            threads = threads[self._register(guard.lstrip("!"))[threads] != guard.startswith("!")]
        self.count = len(threads)
        self.active = ALL if self.count == self.batch.size else threads

    def read(self, operand: Any) -> Array:
        if operand in self.registers:
            return self.registers[operand][self.active]
        if operand[0] == "!":
            return ~self.read(operand[1:])
        if operand in self.batch.named:
            return np.broadcast_to(self.batch.named[operand], self.batch.size)[self.active].astype(np.uint64)
        if operand in self.params:  # its address, for `ld.param` to choose among them
            return np.full(self.count, list(self.params).index(operand) * _PARAM_SPACING, np.uint64)
        if operand.startswith("__local_depot"):
            return np.full(self.count, self.local_start, np.uint64)
        if operand[0].isdigit() or operand[0] == "-":
            value = int(operand[2:], 16) if operand[:2] in ("0f", "0d") else int(operand.rstrip("U"), 0)
            return np.full(self.count, value % 2**64, np.uint64)
        return self._register(operand)[self.active]

    def write(self, name: Any, value: Array) -> None:
        if name != "_":
            register = self._register(name)
            register[self.active] = value.astype(register.dtype, copy=False)

    def read_param(self, operand: str, skipped: int) -> Array:
        """The bits from `skipped` bytes after the operand's address."""
        name, offset = _base_and_offset(operand)
        if name in self.params:
            word, byte = divmod(offset + skipped, 8)
            return self.params[name][word][self.active] >> 8 * byte
        which, byte_of_each = np.divmod(self.address(operand) + skipped, _PARAM_SPACING)
        if byte_of_each.max() >= 8:
            raise Unsupported
        choices = np.stack([words[0][self.active] for words in self.params.values()])
        return choices[which, np.arange(self.count)] >> 8 * byte_of_each.astype(np.uint64)

    def write_param(self, operand: str, skipped: int, size: int, value: Array) -> None:
        name, offset = _base_and_offset(operand)
        word, byte = divmod(offset + skipped, 8)
        bits = self.params.setdefault(name, {}).setdefault(word, np.zeros(self.batch.size, np.uint64))
        mask = np.uint64((1 << 8 * size) - 1 << 8 * byte)
        bits[self.active] = bits[self.active] & ~mask | value.astype(np.uint64) << 8 * byte & mask

    def address(self, operand: str) -> Array:
        base, offset = _base_and_offset(operand)
        return self.read(base).astype(np.int64) + offset

    def open(self, mods: list[str], address: Array, size: int, count: int, store: bool) -> tuple[Array, Array]:
        """Check an access of `count` items of `size` bytes; return memory and indices into it."""
        batch, thread = self.batch, self.batch.thread[self.active]
        if "shared" in mods:
            space, memory, limit = "shared", batch.shared, batch.shared_bytes
            owner = thread // batch.module.threads
        elif "local" in mods or ("global" not in mods and address.max() < batch.local_bytes):
            space, memory, limit, owner = "local", batch.local, batch.local_bytes, thread
        else:
            return batch.memory.open(address, size, count, thread // 32, store)
        address = address.astype(np.int32)
        if (address % (size * count)).any() or address.min() < 0 or address.max() >= limit:
            raise Fault(f"bad {space}-memory address")
        return memory.view(f"u{size}"), (owner * limit + address) // size

    def _register(self, name: str) -> Array:
        if name not in self.registers:
            widths = self.function.widths
            bits = widths.get(name) or widths.get(name.rstrip("0123456789"))
            if bits is None:  # a special register, such as the clock
                raise Unsupported
            self.registers[name] = np.zeros(self.batch.size, bool if bits == 1 else f"u{bits // 8}")
        return self.registers[name]


def _base_and_offset(operand: str) -> tuple[str, int]:
    base, _, offset = operand[1:-1].partition("+")
    return base, int(offset or "0", 0)
