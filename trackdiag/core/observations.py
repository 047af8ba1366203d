"""What the checks saw of a training program. The rules turn it into findings, and the record keeps it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

# "certain" is a mistake, and "error" a grave one. "suspected" is one only if the loss stalls, "info" may be meant, and
# a "fact" informs a rule.
Level = Literal["certain", "error", "suspected", "info", "fact"]

CHECKED, SKIPPED = "checked", "skipped"  # `where` is the subject of a check, and `message` any reason for skipping it
BASELINE = "baseline"  # the loss that a model gets without reading its input
LOSS_FUNCTION = "loss function"  # `where` names one that the first pass called, and `evidence` may give its classes
BACKPROPAGATED = "backpropagated"  # the values that the first steps called backward() on, one for each step
MOVING_TARGETS = "moving targets"  # the loss is that of an agent or a GAN, or its targets come from a network
CRITIC = "critic"  # `where` is a network against whose score another is trained, or "" for the model
POLICY_KL = "policy kl"  # how far an on-policy ratio has moved from 1, at one of the first steps
SINGULAR = "singular"  # an operation that made, or could have made, NaN or inf from finite values
STRUCTURE = "structure"  # `evidence` names what the model has, such as "norms" and "residuals"
UNUSED = "unused"  # `evidence` names the layers that take no part in a pass's loss
GRADIENT_LOST = "gradient lost"  # the operation that keeps the gradient from the layer `where`
BACKWARD_AT, STEPPED_AT = "backward at", "stepped at"  # `source` is a line that calls backward(), or step()
IN_EVAL_MODE = "in eval mode"  # `where` is a network that has run in it, or "" for the model
DATA = "data counts"  # `where` names the data, such as "training". A later one replaces an earlier one
BATCH = "batch"  # how the batch of a step that went wrong compares with those before it


@dataclass(frozen=True)
class Observation:
    """One thing that a check saw.

    Attributes:
        topic: The id of the rule that reports it, or for a fact one of this module's constants.
        message: What was seen, in a sentence or two.
        advice: The fix.
        where: The module or parameter concerned, or "".
        evidence: The numbers behind the message, by name.
        source: The user's file and line, as "train.py:41", or "".
        level: How sure it is to be a mistake.
        step: The optimizer step that it concerns.
        mistake: The id of the mistake, whose family is `topic`. It is "" for a fact.
    """

    topic: str
    message: str
    advice: str = ""
    where: str = ""
    evidence: Mapping[str, float] = field(default_factory=dict)
    source: str = ""
    level: Level = "certain"
    step: int = 0
    mistake: str = ""


def data_counts(observations: Iterable[Observation]) -> list[Observation]:
    """The latest count of each set of data."""
    return list({seen.where: seen for seen in observations if seen.topic == DATA}.values())
