"""The list of built-in rules."""

from __future__ import annotations

from trackdiag.diagnosis.rules import (
    activations,
    experts,
    gradients,
    learning,
    logged,
    mistakes,
    nonfinite,
    norms,
    numerics,
    plasticity,
    replicas,
    updates,
    wiring,
)
from trackdiag.diagnosis.rules.base import BuiltInRule

# The rules run in this order. Where two would fire on the same sample, the earlier one is taken for the cause.
_IN_ORDER = (
    replicas.ReplicasDiffer(),
    mistakes.LossInput(),
    mistakes.Broadcast(),
    learning.LossTerms(),
    mistakes.BatchMixing(),
    mistakes.LabelLeak(),
    mistakes.Mode(),
    mistakes.InputScale(),
    learning.Data(),
    mistakes.Optimizer(),
    mistakes.Init(),
    mistakes.Graph(),
    wiring.StaleGradients(),
    gradients.ExplodingGradients(),
    activations.AttentionLogitGrowth(),
    updates.UpdateTooLarge(),
    nonfinite.Nonfinite(),
    logged.PolicyJump(),
    logged.EntropyCollapse(),
    numerics.GradientUnderflow(),
    norms.NormEps(),
    norms.BatchNormGap(),
    numerics.LogitDrift(),
    experts.ExpertCollapse(),
    plasticity.PlasticityLoss(),
    activations.DeadUnits(),
    activations.SaturatedUnits(),
    activations.RepresentationCollapse(),
    wiring.NotUpdated(),
    gradients.VanishingGradients(),
    wiring.NoGradient(),
    numerics.AdamEps(),
    updates.UpdateTooSmall(),
    logged.LossSpike(),
    learning.NotLearning(),
)
BUILT_IN: dict[str, BuiltInRule] = {rule.id: rule for rule in _IN_ORDER}
