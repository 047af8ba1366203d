"""Four published results, rebuilt small on trackdiag's public API. Each prints its figures and draws a picture.

python examples/published.py [xiong glorot wortsman sokar] [--pictures FOLDER]
"""

import argparse
import tempfile
from pathlib import Path

import altair as alt
import numpy as np
import torch
from torch import nn

import trackdiag
from trackdiag.tasks import digits

SEEDS = range(3)


def watched(model, loss, steps=1, lr=0.0, **options):
    """Train with Adam, and return the record."""
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    with trackdiag.watch(model, dir=tempfile.mkdtemp(), run=False, rules=False, **options) as monitor:
        for step in range(steps):
            optimizer.zero_grad()
            (value := loss(step)).backward()
            optimizer.step()
            monitor.log({"loss": value})
    return trackdiag.load(monitor.dir)


def classify(model, labels=None):
    """The loss on a batch of digits, with their own labels or those that `labels(step)` gives."""
    images, own = digits.load()[0].tensors

    def loss(step):
        rows = torch.randint(len(images), (128,))
        return nn.functional.cross_entropy(model(images[rows]), (labels(step) if labels else own)[rows])

    return loss


def xiong(seed):
    """Xiong et al. 2020, Theorem 1: at initialisation, the last layer's gradient falls with depth only for pre-norm."""
    for pre_norm in (False, True):
        for depth in (6, 12, 24):
            options = {"dropout": 0, "batch_first": True, "norm_first": pre_norm}
            blocks = [nn.TransformerEncoderLayer(128, 1, 128, **options) for _ in range(depth)]
            for block in blocks:  # their setting: zero queries and keys, and Xavier for the rest
                nn.init.zeros_(block.self_attn.in_proj_weight)
                for weight in (
                    block.self_attn.in_proj_weight[256:],
                    block.self_attn.out_proj.weight,
                    block.linear1.weight,
                    block.linear2.weight,
                ):
                    nn.init.xavier_normal_(weight)
            model = nn.Sequential(*blocks, *[nn.LayerNorm(128)] * pre_norm, nn.Linear(128, 10))
            x, y = torch.randn(8, 32, 128), torch.randint(10, (8 * 32,))
            history = watched(model, lambda _, m=model, x=x, y=y: nn.functional.cross_entropy(m(x).flatten(0, 1), y))
            yield (
                "pre-norm" if pre_norm else "post-norm",
                depth,
                history.reports[0].tensors["grad"][f"{depth - 1}.linear2.weight"].norm,
            )


def glorot(seed):
    """Glorot and Bengio 2010, section 4: with the standard initialisation, back-propagated gradients shrink."""
    for name in ("standard", "Xavier"):
        layers = [nn.Linear(64 if i == 0 else 500, 500) for i in range(5)]
        for layer in layers if name == "Xavier" else ():
            nn.init.xavier_uniform_(layer.weight)
        model = nn.Sequential(
            nn.Flatten(), *(part for layer in layers for part in (layer, nn.Tanh())), nn.Linear(500, 10)
        )
        flows = watched(model, classify(model)).reports[0].tensors["act_grad"]
        yield from ((name, i + 1, flows[str(2 * i + 1)].std / flows["9"].std) for i in range(5))


class Attention(nn.Module):
    def __init__(self, qk_norm):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.qk_norm = nn.LayerNorm(8) if qk_norm else nn.Identity()

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(self.qk_norm(q), self.qk_norm(k), v)
        return x + self.out(attended.transpose(1, 2).flatten(2))


def wortsman(seed):
    """Wortsman et al. 2023, section 3.3: at a high learning rate attention logits pass 1e4, but not with qk-norm."""
    for name in ("plain", "qk-norm"):
        blocks = (Attention(name == "qk-norm") for _ in range(2))
        model = nn.Sequential(nn.Linear(8, 32), *blocks, nn.LayerNorm(32), nn.Flatten(), nn.Linear(256, 10))
        history = watched(model, classify(model), 200, 0.3, attention=True, every=25)
        print(f"  {name}, seed {seed}: final loss {history.series('loss').values[-20:].mean():.2f}")
        yield from (
            (name, r.step, max(r.scalars[f"attention_logit/{block}"] for block in "12")) for r in history.reports
        )


def sokar(seed):
    """Sokar et al. 2023: targets that keep changing leave more units dormant."""
    for name in ("fixed labels", "labels reshuffled every 100 steps"):
        model = nn.Sequential(
            nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
        )
        draws = torch.randint(10, (10, 1437))
        loss = classify(model, None if name == "fixed labels" else lambda step, draws=draws: draws[step // 100])
        dormant = watched(model, loss, 1000, 1e-2, every=100).series("dormant_units/4")
        yield from (
            (name, step, share) for step, share in zip(dormant.steps.tolist(), dormant.values.tolist(), strict=True)
        )


RESULTS = {
    xiong: ("layers", "gradient norm of the last layer", "linear"),
    glorot: ("layer", "std of the gradient, over the last layer's", "linear"),
    wortsman: ("step", "largest attention logit", "log"),
    sokar: ("step", "share of the second layer's units that are dormant", "linear"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="*", default=[result.__name__ for result in RESULTS])
    parser.add_argument("--pictures", type=Path, default=Path())
    options = parser.parse_args()
    for result, (x, y, scale) in ((r, axes) for r, axes in RESULTS.items() if r.__name__ in options.results):
        print(result.__doc__)
        points = {}
        for seed in SEEDS:
            torch.manual_seed(seed)
            for series, at, value in result(seed):
                points.setdefault(series, {}).setdefault(at, []).append(value)
        rows = [{"series": s, "x": at, "y": float(np.mean(v))} for s, own in points.items() for at, v in own.items()]
        for series in points:
            print(f"  {series}:", ", ".join(f"{row['y']:.3g} at {row['x']}" for row in rows if row["series"] == series))
        colours = alt.Color(
            "series:N",
            title=None,
            scale=alt.Scale(range=["#0072B2", "#E69F00"]),
            legend=alt.Legend(orient="bottom", labelLimit=300),
        )
        chart = alt.Chart(alt.Data(values=rows), width=360, height=240).mark_line(point=True)
        axes = alt.X("x:Q", title=x, axis=alt.Axis(tickMinStep=1)), alt.Y("y:Q", title=y, scale=alt.Scale(type=scale))
        chart.encode(*axes, colours).save(options.pictures / f"{result.__name__}.png", scale_factor=1.3)


if __name__ == "__main__":
    main()
