"""Absent tensors behave as explicit zeros."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.harness import assert_close, check, infer, train
from helpers.problems import DIRECTIONS, VARIANTS, make

ABSENT = {"bias": ["bias"], "src_iter": ["src_iter"], "dst_iter": ["dst_iter"], "all": ["bias", "src_iter", "dst_iter"]}


@pytest.mark.parametrize("absent", ABSENT)
@pytest.mark.parametrize("variant", VARIANTS)
def test_absent_tensors_are_zeros(isa, variant, absent):
    for batch in range(1, 10):
        full = make(variant, DIRECTIONS[batch % 4], steps=3, batch=batch, layers=1 + batch % 2, seed=batch)
        bare = replace(full, **dict.fromkeys(ABSENT[absent], False))
        zeroed = {name: np.zeros_like(value) for name, value in full.data().items()} | bare.data()
        explicit = train(full, isa, zeroed)
        assert_close(infer(bare, isa), explicit, bare)
        assert_close(train(bare, isa), explicit, bare)


@pytest.mark.parametrize("validity", ["seq_lengths", "mask"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_nothing_optional_but_the_padding(isa, variant, validity):
    bare = dict.fromkeys(ABSENT["all"], False)
    check(make(variant, "bidirectional_concat", batch=6, layers=2, validity=validity, **bare), isa)
