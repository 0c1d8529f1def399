"""Instructions in which the 32 threads of a warp exchange values."""

import numpy as np

from . import alu
from .errors import Unsupported
from .frame import Frame, Handlers
from .values import Array, decode, encode, pack, width


def _shfl(frame: Frame, mods: list[str], to: str, source: str, other: str, clamp: str, _members: str) -> None:
    lane, b = np.arange(frame.count) % 32, frame.read(other).astype(np.int64) & 31
    partner = {"bfly": lane ^ b, "idx": b, "up": lane - b, "down": lane + b}[mods[1]]
    if frame.count % 32 or "|" in to or clamp not in ("31", "0", "0x1f"):
        raise Unsupported
    partner = np.where((partner < 0) | (partner > 31), lane, partner)
    frame.write(to, frame.read(source)[np.arange(frame.count) - lane + partner])


def _redux(frame: Frame, mods: list[str], to: str, source: str, members: str) -> None:
    if (frame.read(members).astype(np.int32) != -1).any():
        raise Unsupported
    total, *lanes = frame.read(source).reshape(-1, 32).T.copy()
    for lane in lanes:
        total = alu.compute(mods[1], mods[2:], [total, lane])
    frame.write(to, total.repeat(32))


def _matrix_slots(frame: Frame, mods: list[str], address: str, matrix: int) -> tuple[Array, list[Array]]:
    """Where each thread's two 16-bit items of one 8x8 matrix lie in shared memory."""
    if "m8n8" not in mods:
        raise Unsupported
    lane = np.arange(frame.count) % 32
    rows, pairs = frame.address(address), (2 * (lane % 4), 2 * (lane % 4) + 1)
    first = np.arange(frame.count) - lane + 8 * matrix
    places = [(p, lane // 4) if "trans" in mods else (lane // 4, p) for p in pairs]
    opened = [frame.open(["shared"], rows[first + r] + 2 * c, 2, 1, False) for r, c in places]
    return opened[0][0], [index for _, index in opened]


def _ldmatrix(frame: Frame, mods: list[str], to: list[str], address: str) -> None:
    slots = [_matrix_slots(frame, mods, address, m) for m in range(len(to))]
    for name, (data, indices) in zip(to, slots, strict=True):
        frame.write(name, pack([data[i] for i in indices], 16))


def _stmatrix(frame: Frame, mods: list[str], address: str, sources: list[str]) -> None:
    for matrix, name in enumerate(sources):
        data, (low, high) = _matrix_slots(frame, mods, address, matrix)
        value = frame.read(name)
        data[low], data[high] = value.astype(np.uint16), (value >> 16).astype(np.uint16)


def _mma(frame: Frame, mods: list[str], to: list[str], a: list[str], b: list[str], c: list[str]) -> None:
    shape, (result, kind) = mods[2], mods[5:7]
    if result != "f32" or (shape, width(kind)) not in (("m16n8k16", 16), ("m16n8k8", 32)):
        raise Unsupported

    def tile(name: str) -> Array:  # One register across a warp: 8 rows by 4 or 8 items.
        bits = frame.read(name).astype(np.uint32)
        items = decode(bits & 0xFFFFE000 if kind == "tf32" else bits.view(np.uint16), kind)
        return items.astype(np.float64).reshape(frame.count // 32, 8, -1)

    left = np.block([[tile(a[0]), tile(a[2])], [tile(a[1]), tile(a[3])]])
    product = left @ np.block([tile(b[0]), tile(b[1])]).swapaxes(1, 2)
    sums = [decode(frame.read(name), "f32").copy() for name in c]
    for i, name in enumerate(to):
        part = product[:, 8 * (i // 2) : 8 * (i // 2) + 8, i % 2 :: 2].reshape(-1)
        frame.write(name, encode(part + sums[i], "f32"))


HANDLERS: Handlers = {"shfl": _shfl, "redux": _redux, "ldmatrix": _ldmatrix, "stmatrix": _stmatrix, "mma": _mma}
