"""Random bits as a function of a seed and an element's index, so that a backward can draw them again.

They are Philox-4x32-10, as Triton's `tl.philox` gives it. One counter serves several neighbouring elements.
"""

import torch
from torch import Tensor

_LOW = 0xFFFFFFFF


def random_bits(bits: int, seed: Tensor, index: Tensor) -> Tensor:
    """16 or 32 for each index, as int64."""
    counter, lane = index.long() // (128 // bits), index.long() % (128 // bits)
    key, other_key = seed & _LOW, (seed >> 32) & _LOW
    a, b, c, d = counter & _LOW, counter >> 32, counter * 0, counter * 0
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57  # these wrap, and keep all 64 bits
        a, b, c, d = (
            ((second >> 32) ^ b ^ key) & _LOW,
            second & _LOW,
            ((first >> 32) ^ d ^ other_key) & _LOW,
            first & _LOW,
        )
        key, other_key = key + 0x9E3779B9, other_key + 0xBB67AE85
    nth = lane * bits // 32
    word = torch.where(nth < 2, torch.where(nth == 0, a, b), torch.where(nth == 2, c, d))
    return (word >> lane * bits % 32) & (2**bits - 1)
