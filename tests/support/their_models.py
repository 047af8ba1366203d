"""Models and data as a user would write them, with no thought of trackdiag."""

import torch
from sklearn.datasets import load_digits
from torch import nn


def mlp():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10))


def cnn():
    features = nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 3, padding=1), nn.ReLU()
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *features, nn.Flatten(), nn.Linear(256, 10))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(8, 16), nn.Linear(16, 10)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), 2)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x.view(-1, 8, 8))).mean(1))


SMALL = {"vocab_size": 17, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


def bert():
    import transformers

    return transformers.BertForSequenceClassification(transformers.BertConfig(**SMALL, num_labels=10))


def llama():
    import transformers

    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))


def digits():
    x, y = load_digits(return_X_y=True)
    return (x[:400] / 16, y[:400]), (x[400:500] / 16, y[400:500])


def tokens():
    x, y = load_digits(return_X_y=True)
    rows = zip(torch.tensor(x[:300, 24:40]).long().tolist(), y.tolist(), strict=False)
    examples = [{"input_ids": ids, "attention_mask": [1] * 16, "label": label, "text": "a"} for ids, label in rows]
    return {"train": examples[:200], "validation": examples[200:]}
