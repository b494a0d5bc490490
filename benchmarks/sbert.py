"""The text classifier in sentence-transformers and scikit-learn. Runs in .venv-benchmark.

python -m benchmarks.sbert train TRAIN.csv TEST.csv HEAD    prints the test accuracy
python -m benchmarks.sbert predict TEST.csv HEAD            prints the rows with their classes
python -m benchmarks.sbert encoding|tuning TEXTS.csv        is a contender
"""

import csv
import pickle
import sys
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression

from benchmarks.contest import Round, compete

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 32


def read(path: str) -> tuple[list[str], list[str]]:
    with open(path, encoding="utf-8", newline="") as file:
        texts, labels = zip(*list(csv.reader(file))[1:], strict=True)
    return list(texts), list(labels)


def train(train_path: str, test_path: str, head_path: str) -> None:
    model = SentenceTransformer(ENCODER)
    (texts, labels), (test_texts, test_labels) = read(train_path), read(test_path)
    head = LogisticRegression(C=30, max_iter=1000).fit(model.encode(texts), labels)
    Path(head_path).write_bytes(pickle.dumps(head))
    print(head.score(model.encode(test_texts), test_labels))


def predict(path: str, head_path: str) -> None:
    head, (texts, _) = pickle.loads(Path(head_path).read_bytes()), read(path)
    found = head.predict_proba(SentenceTransformer(ENCODER).encode(texts))
    rows = zip(texts, head.classes_[found.argmax(axis=1)], found.max(axis=1), strict=True)
    csv.writer(sys.stdout).writerows(rows)


def encoding(path: str) -> Round:
    model, (texts, _) = SentenceTransformer(ENCODER), read(path)
    return lambda: len(model.encode(texts))


def tuning(path: str) -> Round:
    """One epoch of the whole model. Each batch is padded to its longest text."""
    model, (texts, labels) = SentenceTransformer(ENCODER).train(), read(path)
    classes = sorted(set(labels))
    targets = torch.tensor([classes.index(label) for label in labels], device=model.device)
    head = torch.nn.LazyLinear(len(classes), device=model.device)
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], 1e-4, fused=True)

    def work() -> float:
        for rows in torch.randperm(len(texts)).split(BATCH_SIZE):
            inputs = model.tokenizer([texts[i] for i in rows], padding=True, return_tensors="pt")
            logits = head(model(dict(inputs.to(model.device)))["sentence_embedding"])
            loss = torch.nn.functional.cross_entropy(logits, targets[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()  # Waits for the device.
        return len(texts)

    return work


if __name__ == "__main__":
    if sys.argv[1] == "train":
        train(*sys.argv[2:])
    elif sys.argv[1] == "predict":
        predict(*sys.argv[2:])
    else:
        compete({"encoding": encoding, "tuning": tuning})
