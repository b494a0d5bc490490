"""The sizes and the batches that all contenders share. Needs only NumPy."""

import numpy as np

PRECISION = "BENCHMARK_PRECISION"  # In the environment, for the recipes' contenders.
IN_FLOAT32 = ("env", f"{PRECISION}=float32")

# The character model of TensorFlow's text-generation tutorial, at half its width.
SYMBOLS, EMBEDDING, UNITS, ROWS, TIME = 65, 256, 512, 64, 100
GATES = {"lstm": 4, "gru": 3}
CHAR_STEPS = 3  # In a round.
SAMPLE_LENGTH = 200

# The chatbot's defaults.
SUBWORDS, BOT_EMBEDDING, BOT_UNITS = 2000, 128, 256

# The fine-tuning recipe's defaults.
PRETRAINED, RANK, TUNING_ROWS, TUNING_TIME = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 2, 256
TUNING_STEPS = 2  # In a round.
QUESTION, REPLY_TOKENS = "Tell me a long story about a lighthouse.", 64


def token_rows() -> np.ndarray:
    """[rows, time], with no padding, so that the recipe gains nothing from its packing."""
    return np.random.default_rng(0).integers(99, 9999, (TUNING_ROWS, TUNING_TIME), dtype=np.int32)


def char_windows() -> np.ndarray:
    """[rows, time + 1]. What the text says makes no difference to the speed."""
    return np.random.default_rng(0).integers(SYMBOLS, size=(ROWS, TIME + 1), dtype=np.int32)


def char_flops(cell: str) -> int:
    """A character's share of the recurrent matmuls: one forward, and two backward."""
    return 3 * 2 * UNITS * UNITS * GATES[cell]


def load_pairs(path: str) -> list[tuple[np.ndarray, np.ndarray]]:
    with np.load(path) as archive:
        arrays = list(archive.values())
    return list(zip(arrays[::2], arrays[1::2], strict=True))


def real_tokens(batches: list[tuple[np.ndarray, np.ndarray]]) -> int:
    return sum(int(np.count_nonzero(replies)) for _, replies in batches)
