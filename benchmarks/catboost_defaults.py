"""CatBoost with its defaults. Prints its test error: log loss, or RMSE for a regression.

python -m benchmarks.catboost_defaults TRAIN.csv TEST.csv TASK LABEL EXCLUDED,COLUMNS
"""

import sys

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor


def test_error(train_path: str, test_path: str, task: str, label: str, excluded: str) -> float:
    parts = [pd.read_csv(path, na_values=[" "]) for path in (train_path, test_path)]
    table = pd.concat(parts, ignore_index=True).drop(
        columns=excluded.split(",") if excluded else []
    )
    labels, first_test_row = table.pop(label).to_numpy(), len(parts[0])
    words = list(table.select_dtypes(exclude="number"))
    table[words] = table[words].fillna("")
    kind = CatBoostRegressor if task == "regression" else CatBoostClassifier
    model = kind(verbose=False, allow_writing_files=False)
    model.fit(table[:first_test_row], labels[:first_test_row], cat_features=words)
    test, actual = table[first_test_row:], labels[first_test_row:]
    if task == "regression":
        return float(np.sqrt(np.mean((model.predict(test) - actual) ** 2)))
    likelihoods = (model.predict_proba(test) * (actual[:, None] == model.classes_)).sum(axis=1)
    return float(-np.log(likelihoods.clip(np.finfo(np.float32).eps)).mean())


if __name__ == "__main__":
    print(test_error(*sys.argv[1:]))
