"""The flags that control how a pretrained model writes its replies."""

from dataclasses import dataclass

from common.base.errors import UserError
from common.base.flags import flag
from common.base.settings.run import RunSettings

TOP_K = 50  # Sampling is limited to this many of the most likely tokens, as in transformers.


@dataclass(frozen=True)
class GenerationSettings(RunSettings):
    """Flags for generating replies."""

    checkpoint: str = flag(
        "best",
        "Use the weights with the lowest validation loss, the latest ones, or those of the "
        "pretrained model (base), which needs no run folder.",
        choices=("best", "last", "base"),
        saved=False,
    )
    system: str = flag(
        "",
        "System prompt for dialogues that have none. By default, training uses the base model's, "
        "and other modes use the most common one in the training data.",
    )
    temperature: float = flag(
        0.0, "Sampling temperature. 0 always takes the most likely token.", low=0, saved=False
    )
    top_p: float = flag(
        0.9, "Sample from the most likely tokens whose probabilities add up to this.",
        low=0, high=1, saved=False,
    )  # fmt: skip
    max_tokens: int = flag(
        1024, "Maximum number of tokens in a reply.", low=1, high=16_384, saved=False
    )
    history: int = flag(
        512, "Number of tokens of earlier turns that the chat keeps. 0 keeps none.",
        low=0, high=131_072, saved=False,
    )  # fmt: skip
    transcript: str = flag("", "File to which --mode=chat appends the conversation.", saved=False)
    export_format: str = flag(
        "transformers",
        "Export for transformers, or write a GGUF file and a Modelfile for llama.cpp and Ollama.",
        choices=("transformers", "gguf"),
        saved=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.checkpoint == "base" and self.mode == "train":
            raise UserError("--checkpoint=base is not for training. Add a --mode, such as chat.")
