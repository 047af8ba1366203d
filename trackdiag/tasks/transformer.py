"""A transformer block whose normalisation is a setting."""

from __future__ import annotations

from torch import Tensor, nn


def make_norm(width: int, kind: str, affine: bool) -> nn.Module:
    return {"layer": nn.LayerNorm, "rms": nn.RMSNorm}[kind](width, elementwise_affine=affine)


class Block(nn.Module):
    """x + f(norm(x)) for "pre", norm(x + f(x)) for "post", and x + f(x) for "none"."""

    def __init__(self, width: int, heads: int, placement: str, kind: str, affine: bool) -> None:
        super().__init__()
        self.placement = placement
        self.attn = nn.MultiheadAttention(width, heads, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        if placement != "none":
            self.norm1, self.norm2 = make_norm(width, kind, affine), make_norm(width, kind, affine)

    def forward(self, x: Tensor) -> Tensor:
        pre, post = self.placement == "pre", self.placement == "post"
        h = self.norm1(x) if pre else x
        x = x + self.attn(h, h, h, need_weights=False)[0]
        x = self.norm1(x) if post else x
        x = x + self.mlp(self.norm2(x) if pre else x)
        return self.norm2(x) if post else x
