"""`model.learn(..., callback=TrackdiagCallback())` for Stable-Baselines3."""

from trackdiag.core.notices import require

require("stable_baselines3", "sb3")
from trackdiag.integrations.sb3.callback import TrackdiagCallback  # noqa: E402

__all__ = ["TrackdiagCallback"]
