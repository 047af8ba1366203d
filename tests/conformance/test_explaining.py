"""The measurements give the whole batch's values, however the step is split up or scaled."""

import pytest
import torch

import trackdiag
from tests.conformance import explaining
from tests.conformance.test_ranks import SUMS_ON_GLOO, TORCHRUN
from tests.support.toy import ROOT, python


@pytest.mark.parametrize("parts", [1, 4])
@pytest.mark.parametrize(("scale", "fused"), [(None, False), (1024.0, False), (1024.0, True)])
def test_under_accumulation_and_a_scaler(parts, scale, fused):
    scaler = scale and torch.amp.GradScaler("cpu", scale)
    explaining.train(explaining.network(), "record", parts, scaler, fused=fused)
    first, *_ = explaining.assert_right("record")
    if parts > 1:
        assert first.scalars["global/noise_scale"] == pytest.approx(explaining.noise_scale(parts), rel=1e-3)


@pytest.mark.slow
@SUMS_ON_GLOO
def test_under_ddp_and_fsdp2():
    python(*TORCHRUN, ROOT / "tests/conformance/explaining.py")
    first, *_ = explaining.assert_right("ddp")
    assert first.scalars["global/noise_scale"] == pytest.approx(explaining.noise_scale(2), rel=1e-3)
    sharded, *_ = explaining.assert_right("fsdp", withheld=["spectral_norm", "stable_rank"])
    # FSDP2 shows no single pass's gradient, so the norms' gains give the noise scale, as they do for one pass.
    explaining.train(explaining.network(), "alone")
    alone = trackdiag.load("alone").reports[0]
    assert sharded.scalars["global/noise_scale"] == pytest.approx(alone.scalars["global/noise_scale"], rel=1e-3)
