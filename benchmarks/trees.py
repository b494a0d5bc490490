"""scikit-learn's boosted trees, on the columns that the census recipe uses.

python -m benchmarks.trees ARRAYS.npz
"""

import json
import sys

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from common.nn.metrics.binary import binary_metrics

if __name__ == "__main__":
    data = np.load(sys.argv[1])
    trees = HistGradientBoostingClassifier(categorical_features=data["categorical"], random_state=0)
    trees.fit(data["train"], data["train_labels"])
    print(json.dumps(binary_metrics(data["test_labels"], trees.predict_proba(data["test"])[:, 1])))
