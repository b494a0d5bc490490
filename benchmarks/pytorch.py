"""The same models in PyTorch. Runs in .venv-benchmark."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from benchmarks import workloads as w
from benchmarks.contest import Round, compete

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _train(model: nn.Module, loss_fn: Callable[..., Any], batches: Sequence[Any], n: int) -> Round:
    optimizer = torch.optim.Adam(model.to(DEVICE).parameters())

    def work() -> float:
        for batch in batches:
            optimizer.zero_grad()
            loss = loss_fn(*(torch.from_numpy(array).long().to(DEVICE) for array in batch))
            loss.backward()
            optimizer.step()
        loss.item()  # Waits for the device.
        return n

    return work


def char_rnn(cell: str) -> Round:
    embedding, head = nn.Embedding(w.SYMBOLS, w.EMBEDDING), nn.Linear(w.UNITS, w.SYMBOLS)
    rnn = {"lstm": nn.LSTM, "gru": nn.GRU}[cell](w.EMBEDDING, w.UNITS, batch_first=True)

    def loss_fn(windows: torch.Tensor) -> torch.Tensor:
        logits = head(rnn(embedding(windows[:, :-1]))[0])
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    batches = [(w.char_windows(),)] * w.CHAR_STEPS
    model = nn.ModuleList([embedding, rnn, head])
    return _train(model, loss_fn, batches, w.CHAR_STEPS * w.ROWS * w.TIME)


class Seq2Seq(nn.Module):
    """It runs the encoder over the padding, and takes no logits there. Both are to its benefit:
    packed sequences would leave oneDNN's fused LSTM."""

    def __init__(self) -> None:
        super().__init__()
        width, units = w.BOT_EMBEDDING, w.BOT_UNITS
        self.embedding = nn.Embedding(w.SUBWORDS, width)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        self.bias = nn.Parameter(torch.zeros(w.SUBWORDS))
        self.encoder, self.decoder = (nn.LSTM(width, units, batch_first=True) for _ in range(2))
        self.recall, self.query, self.combine = (nn.Linear(units, width) for _ in range(3))
        self.norm = nn.LayerNorm(width)

    def forward(self, prompts: torch.Tensor, replies: torch.Tensor) -> torch.Tensor:
        vectors = self.embedding(prompts)
        outputs, state = self.encoder(vectors)
        memory = self.recall(outputs) + vectors
        shifted = functional.pad(replies[:, :-1], (1, 0), value=1)
        outputs, _ = self.decoder(self.embedding(shifted), state)
        context = functional.scaled_dot_product_attention(
            self.query(outputs), memory, memory, (prompts != 0)[:, None]
        )
        real = replies != 0
        mixed = self.norm(self.combine(outputs) + context)[real]
        logits = functional.linear(mixed, self.embedding.weight, self.bias)
        return functional.cross_entropy(logits, replies[real])


def seq2seq(path: str) -> Round:
    model, batches = Seq2Seq(), w.load_pairs(path)
    return _train(model, model, batches, w.real_tokens(batches))


if __name__ == "__main__":
    compete({fn.__name__: fn for fn in (char_rnn, seq2seq)})
