"""Random bits as a function of a seed and an element's index, so that a backward can draw them again.

They are Philox-4x32-10, as Triton's `tl.philox` gives it. One counter serves several neighbouring elements.
"""

import torch
from torch import Tensor

_LOW = 0xFFFFFFFF


def random_bits(bits: int, seed: Tensor, index: Tensor) -> Tensor:
    """32 uniform bits for each index, as int64. So many of them, the highest 16 or all, are the index's own.

    Two neighbours that share a word see its halves in opposite orders. So a comparison with a threshold has its exact
    rate, and depends on the neighbour only once in 65,536 times.
    """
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
    return word if bits == 32 else torch.where(lane % 2 == 0, (word << 16 | word >> 16) & _LOW, word)
