"""Packed sequences, against each sequence run alone in float64, and against the padded form with a mask."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence

import trackdiag
from trackdiag import InputError, ablation, saliency

LENGTHS = [4, 2, 5, 2, 1, 4]


def sequences(lengths=LENGTHS):
    return [torch.randn(n, 3, dtype=torch.float64) for n in lengths]


def by_hand(one, rows):
    """The sum of squared Jacobians at each (time, feature), and the number of sequences that reach each time."""
    squares = [torch.autograd.functional.jacobian(one, row).square().reshape(-1, *row.shape).sum(0) for row in rows]
    return pad_sequence(squares).sum(1), pad_sequence([torch.ones(len(row), 1) for row in rows]).sum(1)


@pytest.mark.parametrize("chunk_size", [256, 4, 1])
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("output", ["last", "packed", "padded"])
@pytest.mark.mostly_slow
def test_saliency_equals_that_of_each_sequence_alone(chunk_size, is_sorted, output):
    gru, rows = nn.GRU(3, 4, bidirectional=True).double(), sequences(sorted(LENGTHS)[::-1] if is_sorted else LENGTHS)
    fn = {
        "last": lambda packed: gru(packed)[1].transpose(0, 1),
        "packed": gru,
        "padded": lambda packed: pad_packed_sequence(gru(packed)[0], batch_first=True)[0],
    }[output]
    sums, counts = by_hand(lambda row: gru(row)[output == "last"], rows)
    packed = pack_sequence(rows, enforce_sorted=is_sorted)
    scores = saliency(fn, packed, chunk_size=chunk_size)
    assert scores.shape == (5, 3)
    np.testing.assert_allclose(scores.values, (sums / counts).flatten(), rtol=1e-10)
    pooled = saliency(fn, packed, names=list("abc"), scaled=True, chunk_size=chunk_size)
    np.testing.assert_allclose(pooled.values, sums.sum(0) / counts.sum() * torch.cat(rows).var(0, False), rtol=1e-10)


@pytest.mark.parametrize("method", ["jacobian", "fisher", "summed"])
def test_beside_other_inputs_it_equals_the_padded_form(method):
    lstm, rows, static = nn.LSTM(3, 4, batch_first=True).double(), sequences(), torch.randn(6, 4, dtype=torch.float64)
    mask = torch.arange(5) < torch.tensor(LENGTHS)[:, None]
    packed = saliency(
        lambda steps, static: lstm(steps)[1][0][0] * static,
        {"steps": pack_sequence(rows, enforce_sorted=False), "static": static},
        method=method,
        chunk_size=4,
    )
    padded = saliency(
        lambda steps, static: lstm(steps)[0][range(6), mask.sum(1) - 1] * static,
        {"steps": pad_sequence(rows, batch_first=True), "static": static},
        method=method,
        mask={"steps": mask},
    )
    assert packed.names == padded.names
    np.testing.assert_allclose(packed.values, padded.values, rtol=1e-10)


@pytest.mark.parametrize("embeds", ["the data", "batch first", "time first"])
def test_packed_token_ids_get_a_score_for_each_position(embeds):
    embedding, gru = nn.Embedding(9, 3).double(), nn.GRU(3, 4).double()
    tokens = [torch.randint(8, (n,)) for n in LENGTHS]

    def fn(packed):
        if embeds == "the data":
            return gru(packed._replace(data=embedding(packed.data)))[1][0]
        ids, lengths = pad_packed_sequence(packed, embeds == "batch first", padding_value=8)
        return gru(nn.utils.rnn.pack_padded_sequence(embedding(ids), lengths, embeds == "batch first", False))[1][0]

    sums, counts = by_hand(lambda row: gru(row)[1], [embedding(row).detach() for row in tokens])
    scores = saliency(fn, pack_sequence(tokens, enforce_sorted=False), chunk_size=3)
    np.testing.assert_allclose(scores.values, (sums / counts).sum(1), rtol=1e-10)


@pytest.mark.parametrize("replace", ["mean", "median", "permute"])
def test_ablation_equals_the_padded_form(replace):
    gru, rows, targets = nn.GRU(3, 3, batch_first=True).double(), sequences(), sequences()
    mask, packed_targets = torch.arange(5) < torch.tensor(LENGTHS)[:, None], pack_sequence(targets, False)
    packed = ablation(
        lambda x: (gru(x)[0].data - packed_targets.data) ** 2, pack_sequence(rows, False), replace=replace
    )
    padded = ablation(
        lambda x: (gru(x)[0] - pad_sequence(targets, True))[mask] ** 2,
        pad_sequence(rows, True),
        replace=replace,
        mask=mask,
    )
    np.testing.assert_allclose(packed.values, padded.values, rtol=1e-9)


def test_ablation_uses_the_mean_of_the_real_steps_and_leaves_fixed_targets_alone():
    packed = pack_sequence(rows := [row + 5 for row in sequences()], enforce_sorted=False)
    scores = ablation(lambda x, y: (x.data - y.data).square().sum(1), (packed, packed), fixed=1)
    np.testing.assert_allclose(scores.values, torch.cat(rows).var(0, False), rtol=1e-10)


def test_an_output_with_a_row_for_each_time_step_is_refused_by_name():
    with pytest.raises(InputError, match=r"packs 6 sequences.*PackedSequence"):
        saliency(lambda packed: packed.data * 2, pack_sequence(sequences(), enforce_sorted=False))


def test_a_watch_scores_a_packed_input():
    gru, packed = nn.GRU(3, 4).double(), pack_sequence(rows := sequences(), enforce_sorted=False)
    sums, counts = by_hand(lambda row: gru(row)[0], rows)
    with trackdiag.watch(gru, dir="record", saliency=True, strict=True) as monitor:
        gru(packed)[0].data.sum().backward()
        torch.optim.SGD(gru.parameters(), 0.1).step()
    np.testing.assert_allclose(monitor.latest.attributions["saliency"].values, (sums / counts).flatten(), rtol=1e-10)
