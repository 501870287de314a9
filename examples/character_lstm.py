"""Train a small character model with `bl.nn.LSTM`, quantize it, and compare the losses."""

from copy import deepcopy
from pydoc_data.topics import topics  # Python's own manual: English that every install has

import torch
from torch import nn

import bitlathe as bl

STEPS, BATCH, LENGTH = 300, 32, 64


class CharacterModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(128, 48)
        self.lstm = bl.nn.LSTM(48, 192, batch_first=True)
        self.head = nn.Linear(192, 128)

    def forward(self, characters):
        return self.head(self.lstm(self.embedding(characters))[0])


def sample(text, count):
    return text[torch.randint(len(text) - LENGTH, (count, 1)) + torch.arange(LENGTH + 1)]


def loss_of(model, passages):
    return nn.functional.cross_entropy(model(passages[:, :-1]).mT, passages[:, 1:])


torch.manual_seed(0)
text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))
training, held_out = text.tensor_split([len(text) * 9 // 10])

model = CharacterModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for step in range(1, STEPS + 1):
    loss = loss_of(model, sample(training, BATCH))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

calibration, passages = [sample(training, BATCH)], sample(held_out, 256)
models = {
    "f32": model,
    "int8": bl.quantize(deepcopy(model)),
    "static": bl.quantize(deepcopy(model), bl.Scheme("int8", static=True), calibration=calibration),
    "int4": bl.quantize(deepcopy(model), "int4", calibration=calibration),
}
with torch.no_grad():
    for name, each in models.items():
        size = bl.report(each).nbytes
        print(f"{name:>6}: held-out loss {loss_of(each, passages):.4f}, {size:,} bytes")
