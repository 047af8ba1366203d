"""An attribution in the form of its input: a picture for an image, and coloured text for tokens."""

from __future__ import annotations

import html
import math

import numpy as np
import PIL.Image
import PIL.ImageOps

from trackdiag.core.names import label
from trackdiag.core.scores import FeatureScores

_LEAST_SIDE = 256  # W&B would blur a small picture as it enlarges it
_MOST_TOKENS = 4096


def pixels_of(scores: FeatureScores) -> np.ndarray | None:
    """The scores by row and column, summed over any channels. It is None unless the input could be an image."""
    if scores.shape is None or len(scores.shape) not in (2, 3) or scores.is_of_tokens:
        return None
    pixels = scores.values.reshape(scores.shape)
    return pixels.sum(2 if pixels.shape[2] < pixels.shape[0] else 0) if pixels.ndim == 3 else pixels


def _shades(values: np.ndarray) -> np.ndarray:
    """From 0 for no score to 1 for the highest."""
    positive = np.where(np.isfinite(values), np.maximum(values, 0), 0)
    return positive / positive.max() if positive.any() else positive


def picture(scores: FeatureScores) -> PIL.Image.Image | None:
    """Dark purple is no score, and yellow the highest, as in the charts."""
    if (pixels := pixels_of(scores)) is None:
        return None
    grey = PIL.Image.fromarray((255 * _shades(pixels)).round().astype(np.uint8))
    coloured = PIL.ImageOps.colorize(grey, black="#440154", mid="#21918C", white="#FDE725")
    return PIL.ImageOps.scale(coloured, math.ceil(_LEAST_SIDE / max(pixels.shape)), PIL.Image.Resampling.NEAREST)


def coloured_text(scores: FeatureScores) -> str:
    """HTML in which each token's background is as strong as its score."""
    tokens = zip(scores.names[:_MOST_TOKENS], scores.values, _shades(scores.values), strict=False)
    spans = (
        f'<span title="{score:.3g}" style="background:rgba(230,159,0,{shade:.2f});padding:2px;border-radius:3px">'
        f"{html.escape(label(str(name)))}</span>"
        for name, score, shade in tokens
    )
    rest = f" … and {len(scores.names) - _MOST_TOKENS:,} more" * (len(scores.names) > _MOST_TOKENS)
    return f'<p style="font:15px/1.9 sans-serif;color:#000;background:#fff">{" ".join(spans)}{rest}</p>'
