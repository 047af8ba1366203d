"""Turn a sample's partials into a Report. This runs off the training thread."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from trackdiag.capture.piece import AT_STEP, Piece, Sample
from trackdiag.records import SIGNALS, Report, StatsTable
from trackdiag.reduce.partials import summarise

_NO_SCALER = "a GradScaler multiplies the loss, and its scale is not known. Pass it: watch(model, scaler=scaler)"
_LEAST_LIKELY_SCALE = 128  # gradients that shrink by exactly such a power of two were unscaled, not clipped


def assemble(sample: Sample, histograms: bool) -> Report:
    parts: dict[str, list[StatsTable]] = defaultdict(list)
    for piece in sample.pieces:
        for signal, table in _tables(piece, histograms).items():
            parts[signal].append(table)
    tables = {signal: _joined(found) for signal, found in parts.items()}
    withheld = {key: why for piece in sample.pieces for key, why in piece.withheld.items()}

    scalars = {key: value for piece in reversed(sample.pieces) for key, value in piece.scalars.items()}
    if len(tables.get("grad", ())):
        scalars |= _part_norms(tables["grad"])
        if "grad" not in withheld:
            scalars |= _global_scalars(tables["grad"], tables[AT_STEP])
    if sample.late:
        scalars = {key: value for key, value in scalars.items() if not key.startswith("global/")}
    shown = sample.pieces[-1].shown
    selected = {signal: tables[signal].select(shown) for signal in SIGNALS if signal in tables}
    return Report(
        sample.step,
        scalars,
        {signal: table for signal, table in selected.items() if len(table)},
        {name: scores for piece in sample.pieces for name, scores in piece.attributions.items()},
        withheld=withheld,
        estimated={key: how for piece in sample.pieces for key, how in piece.estimated.items()},
    )


def _tables(piece: Piece, histograms: bool) -> dict[str, StatsTable]:
    tables = {}
    scale = piece.loss_scale
    if "grad" in piece.partials:
        tables[AT_STEP] = summarise(piece.partials[AT_STEP], False, piece.scale_at_step)
        tables["grad"] = summarise(piece.partials["grad"], histograms, scale or 1.0)
        shrunk_by = _exact_power_of_two(_norm(tables["grad"]), _norm(tables[AT_STEP]))
        if scale == 1 and "global/loss_scale" not in piece.scalars and shrunk_by >= _LEAST_LIKELY_SCALE:
            scale = None  # unscaled by hand, outside `scaler.step`
        if scale is None and shrunk_by:  # unscaling and nothing else: no clipping
            tables["grad"] = summarise(piece.partials["grad"], histograms, shrunk_by)
        elif scale is None:
            piece.withhold("grad", _NO_SCALER)
            tables = {}
    if scale is None and "act_grad" in piece.partials:
        piece.withhold("act_grad", _NO_SCALER)
    for signal in piece.partials.keys() - {"grad", AT_STEP}:
        tables[signal] = summarise(piece.partials[signal], histograms, (scale or 1.0) if signal == "act_grad" else 1.0)
    return tables


def _exact_power_of_two(larger: float, smaller: float) -> float:
    """`larger / smaller` if that is a power of two, or else 0."""
    if not 0 < smaller < math.inf or not 0 < larger < math.inf:
        return 0.0
    power = 2.0 ** round(math.log2(larger / smaller))
    return power if math.isclose(larger / smaller, power, rel_tol=1e-9) else 0.0


def _joined(tables: list[StatsTable]) -> StatsTable:
    """Where a name comes twice the later one holds: its own optimizer's, met after the first one's step."""
    if len(tables) == 1:
        return tables[0]
    names = [name for table in tables for name in table.names]
    arrays = (np.concatenate([getattr(t, field) for t in tables]) for field in ("statistics", "grids", "counts"))
    return StatsTable(names, *arrays).select(list(dict.fromkeys(names)))


def _norm(table: StatsTable) -> float:
    return math.nan if table.column("nonfinite").any() else math.hypot(*table.column("norm"))


def _global_scalars(grads: StatsTable, at_step: StatsTable) -> dict[str, float]:
    """Over all gradient elements together. One NaN or inf among them makes these NaN, as it does to clipping."""
    norm, counts, means = _norm(grads), grads.column("count"), grads.column("mean")
    weights = counts / counts.sum()
    with np.errstate(all="ignore"):
        variance = weights @ (grads.column("std") ** 2 + (means - weights @ means) ** 2)
    largest = max(-grads.column("min").min(), grads.column("max").max())
    return {
        "global/grad_norm": norm,
        "global/grad_rms": norm / math.sqrt(counts.sum()),
        "global/grad_max": norm if math.isnan(norm) else float(largest),
        "global/grad_var": norm if math.isnan(norm) else float(variance),
        "global/grad_nonfinite": float(grads.column("nonfinite").sum()),
        "global/clip_factor": _norm(at_step) / norm if norm else 1.0,
    }


def _part_norms(grads: StatsTable) -> dict[str, float]:
    parts: dict[str, list[float]] = defaultdict(list)
    norms = np.where(grads.column("nonfinite") > 0, np.nan, grads.column("norm"))
    for name, norm in zip(grads.names, norms.tolist(), strict=True):
        parts[name.partition(".")[0]].append(norm)
    return {f"part_grad_norm/{part}": math.hypot(*norms) for part, norms in parts.items()}
