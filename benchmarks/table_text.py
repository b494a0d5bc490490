"""Wide & deep beside TF-IDF with logistic regression, on a table that has a column of text.

python -m benchmarks.table_text TABLE.csv LABEL TEXT_COLUMN

Every fifth row is a test row. The score is the AUC for two classes, and else the accuracy.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline

from benchmarks import whole_runs


def compare(path: str, label: str, text: str) -> dict[str, float]:
    table = pd.read_csv(path).dropna(subset=[label, text]).drop_duplicates(text, ignore_index=True)
    test = table[4::5]
    train = table.drop(test.index)
    with tempfile.TemporaryDirectory() as scratch:
        train.to_csv(f"{scratch}/train.csv", index=False)
        test.to_csv(f"{scratch}/test.csv", index=False)
        flags = f"--data={scratch}/train.csv", f"--eval_data={scratch}/test.csv", f"--label={label}"
        ours = whole_runs.train("census", Path(scratch, "run"), *flags)["test"]
    peer = make_pipeline(
        TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True),
        LogisticRegressionCV(Cs=[1, 10, 100], cv=3, scoring="neg_log_loss", max_iter=1000),
    ).fit(train[text], train[label])
    if "auc" in ours:
        theirs = roc_auc_score(test[label], peer.predict_proba(test[text])[:, 1])
        return {"auc": ours["auc"], "tf_idf_auc": float(theirs)}
    theirs = (peer.predict(test[text]) == test[label]).mean()
    return {"accuracy": ours["accuracy"], "tf_idf_accuracy": float(theirs)}


if __name__ == "__main__":
    report = compare(*sys.argv[1:])
    print(report)
    whole_runs.save("table_text", report)
