"""The tests' own dropout masks, from Philox on Python's integers."""

import functools
import math

import numpy as np


def philox(counter, key):
    """Four words from four and two."""
    for turn in range(10):
        (high0, low0), (high2, low2) = divmod(counter[0] * 0xD2511F53, 2**32), divmod(counter[2] * 0xCD9E8D57, 2**32)
        keys = (key[0] + turn * 0x9E3779B9) % 2**32, (key[1] + turn * 0xBB67AE85) % 2**32
        counter = high2 ^ counter[1] ^ keys[0], low2, high0 ^ counter[3] ^ keys[1], low0
    return counter


@functools.cache
def keeps(dims, rate, seed, offset):
    """True where an element survives."""
    count, key = math.prod(dims), divmod(seed, 2**32)[::-1]
    blocks = [philox((block, 0, *divmod(offset, 2**32)[::-1]), key) for block in range(count // 4 + 1)]
    return np.ravel(blocks)[:count].reshape(dims) >= round(rate * 2**32)
