"""The CPU kernel is given raw addresses, by a short way for a lone tensor and by another for many."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from trackdiag.reduce import fused, partials
from trackdiag.reduce.layout import extent, extents


class Subclass(torch.Tensor):
    pass


def freed(start):
    whole = torch.ones(8)
    part = whole[start:]
    whole.untyped_storage().resize_(0)
    return part


READABLE = {
    "float32": lambda: torch.ones(2, 3),
    "bfloat16": lambda: torch.ones(5).bfloat16(),
    "parameter": lambda: nn.Parameter(torch.ones(3).half()),
    "the end of another": lambda: torch.ones(8)[3:],
}
UNREADABLE = {
    "float64": lambda: torch.ones(3).double(),
    "transposed": lambda: torch.ones(2, 3).T,
    "empty": lambda: torch.ones(0),
    "sparse": lambda: torch.ones(3).to_sparse(),
    "meta": lambda: torch.ones(3, device="meta"),
    "subclass": lambda: torch.ones(3).as_subclass(Subclass),
    "lazily negated": lambda: torch.ones(1, dtype=torch.cfloat).conj().imag,
    "freed": lambda: freed(0),
    "the end of a freed one": lambda: freed(3),
}


@given(st.lists(st.sampled_from(list(READABLE)), min_size=1, max_size=6))
def test_a_table_has_each_tensors_own_extent(kinds):
    tensors = [READABLE[kind]() for kind in kinds]
    assert extents(tensors).tolist() == [list(extent(tensor)) for tensor in tensors]


@pytest.mark.parametrize("kind", UNREADABLE)
def test_neither_way_gives_the_address_of_what_cannot_be_read_as_it_lies(kind):
    tensor = UNREADABLE[kind]()
    found = extent(tensor), extents([torch.ones(3), tensor])  # apart, since to print a freed tensor would crash
    assert found == (None, None)


def test_threads_never_share_a_row():
    fused.ready(waits=True)
    with ThreadPoolExecutor(4) as threads:
        rows = list(threads.map(lambda n: fused.reduce_one(torch.full((n,), float(n)), True)[0], range(1, 500)))
    assert [(row[partials.COUNT], row[partials.MAX]) for row in rows] == [(n, n) for n in range(1, 500)]
