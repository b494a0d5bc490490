"""Fine-tunes a pretrained Llama on the replies in your dialogues, with LoRA.

    python -m recipes.finetune --data=FILE
    python -m recipes.finetune --mode=chat
    python -m recipes.finetune --mode=serve    a chat page and an OpenAI-compatible API

Set --data first, then --train_steps. With a GPU, try --preset=gpu.
docs/finetune.md explains the method and what to expect.
"""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from common import Loss, Recipe, Run, converse, devices, export, flag, keras, serving, tf, to_json
from common.data import GenerationSettings, LlamaConfig, Pair, Pretrained, PretrainedBot, Rewording
from common.data import UNSCORED, Rows, load_chats, training_rows, usual_system, with_system
from common.nn import AttentionInputs, Cache, KeysValues, packed_causal_mask
from common.nn import GroupedQueryAttention, PretrainedLayer, RMSNorm, TokenEmbedding, Trapezoid


@dataclass(frozen=True)
class Settings(GenerationSettings, serving.ServeSettings):
    """Flags of the fine-tuned chatbot."""

    pretrained: str = flag(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "Hugging Face name or folder of a Llama model.",
        path=True,
    )  # fmt: skip
    tuning: str = flag(
        "lora", "Train only LoRA's matrices, or all weights. The value adapters means lora.",
        choices=("lora", "full", "adapters"), fixed=True,
    )  # fmt: skip
    rank: int = flag(16, "Rank of LoRA's matrices.", low=1, high=1024, fixed=True)
    max_length: int = flag(
        0, "Number of tokens in each row of a batch. 0 fits it to the data.",
        low=0, high=16_384, fixed=True, inherited=False,
    )  # fmt: skip
    reword: float = flag(
        0.85, "Fraction of a small FAQ's questions to reword.", low=0, high=1, fixed=True
    )
    scored_pairs: int = flag(
        400, "Number of pairs per split in the final evaluation. 0 uses all of them.",
        low=0, high=10**9, inherited=False,
    )  # fmt: skip

    batch_size: int = 2
    learning_rate: float = 0.0002
    train_steps: int = 120
    train_epochs: float = 60  # Only a small data set reaches this limit first.


PRESETS: dict[str, dict[str, float | str]] = {
    "gpu": {
        "pretrained": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "batch_size": 8,
        "learning_rate": 0.0001,
        "train_steps": 2000,
        "train_epochs": 60,
        "scored_pairs": 0,
    },
}

Weights = dict[str, keras.Variable]  # One block's pretrained weights, by name.
Factors = dict[str, tuple[tf.Tensor, tf.Tensor]]  # LoRA's A and B, by the name of their matrix.


class LoRA(keras.Layer):
    """Low-rank adaptation (Hu et al., 2021): a frozen matrix W acts as W + SCALE * B @ A.

    B starts at zero, so training starts from the pretrained model. The A matrices of all blocks are
    stacked, and so are the B matrices, because the optimizer updates a few large weights faster.
    """

    TARGETS = ("attention_in", "attention_out", "mlp_in", "mlp_out")
    SCALE = 8.0  # The paper's alpha / rank. At 8, one learning rate suits LoRA and full tuning.

    def __init__(self, base: Pretrained, rank: int):
        super().__init__(name="lora")
        self.blocks, self.a, self.b = base.config.layers, {}, {}
        for name in self.TARGETS:
            outputs, inputs = base.weights[f"{name}.0"].shape
            normal = keras.initializers.RandomNormal(stddev=inputs**-0.5)
            self.a[name] = self.add_weight((self.blocks, rank, inputs), normal, name=f"{name}_a")
            self.b[name] = self.add_weight((self.blocks, outputs, rank), "zeros", name=f"{name}_b")
        self.built = True

    def factors(self) -> list[Factors]:
        """Returns each block's A and scaled B."""
        a = {name: tf.unstack(self.a[name]) for name in self.TARGETS}
        b = {name: tf.unstack(self.b[name] * self.SCALE) for name in self.TARGETS}
        return [{name: (a[name][i], b[name][i]) for name in a} for i in range(self.blocks)]


class Linear(PretrainedLayer):
    """Multiplies by a pretrained matrix, and adds LoRA's update if it is given A and B."""

    def __init__(self, matrix: keras.Variable):
        super().__init__()
        self.matrix = matrix

    def call(self, x: tf.Tensor, lora: tuple[tf.Tensor, tf.Tensor] | None = None) -> tf.Tensor:
        if lora is None:
            return self.multiply(x, self.matrix)
        a, b = lora
        return self.multiply(x, self.matrix) + self.multiply(self.multiply(x, a), b)


class Attention(PretrainedLayer):
    """Self-attention with rotary position embeddings. One matrix gives queries, keys and values."""

    def __init__(self, config: LlamaConfig, weights: Weights):
        super().__init__()
        self.qkv = Linear(weights["attention_in"])
        self.attend = GroupedQueryAttention(config.heads, config.key_heads, config.head_width)
        self.out = Linear(weights["attention_out"])

    def call(
        self, x: tf.Tensor, inputs: AttentionInputs, cached: KeysValues | None, lora: Factors
    ) -> tuple[tf.Tensor, KeysValues]:
        x, cached = self.attend(self.qkv(x, lora.get("attention_in")), inputs, cached)
        return self.out(x, lora.get("attention_out")), cached


class MLP(PretrainedLayer):
    """The feed-forward network, with SwiGLU (Shazeer, 2020). One matrix gives gate and up."""

    def __init__(self, weights: Weights):
        super().__init__()
        self.gate_up, self.down = Linear(weights["mlp_in"]), Linear(weights["mlp_out"])

    def call(self, x: tf.Tensor, lora: Factors) -> tf.Tensor:
        gate, up = tf.split(self.gate_up(x, lora.get("mlp_in")), 2, axis=1)
        silu = gate * tf.sigmoid(gate)
        return self.down(silu * up, lora.get("mlp_out"))


class Block(PretrainedLayer):
    def __init__(self, config: LlamaConfig, weights: Weights):
        super().__init__()
        self.attention_norm = RMSNorm(weights["attention_norm"], config.epsilon)
        self.attention = Attention(config, weights)
        self.mlp_norm = RMSNorm(weights["mlp_norm"], config.epsilon)
        self.mlp = MLP(weights)

    def call(
        self, x: tf.Tensor, inputs: AttentionInputs, cached: KeysValues | None, lora: Factors
    ) -> tuple[tf.Tensor, KeysValues]:
        attended, cached = self.attention(self.attention_norm(x), inputs, cached, lora)
        x += attended
        return x + self.mlp(self.mlp_norm(x), lora), cached


class Llama(keras.Model):
    def __init__(self, base: Pretrained, settings: Settings):
        super().__init__(autocast=False)
        self.config = config = base.config
        # Frozen weights are not among the model's variables, so checkpoints hold only LoRA's.
        self.pretrained = base.variables(trainable=settings.tuning == "full")
        self.embedding = TokenEmbedding(self.pretrained.embedding)
        self.blocks = [Block(config, weights) for weights in self.pretrained.blocks]
        self.norm = RMSNorm(self.pretrained.norm, config.epsilon)
        self.logits = Linear(self.pretrained.head)
        self.lora = None if settings.tuning == "full" else LoRA(base, settings.rank)
        self.built = True

    def call(
        self, ids: tf.Tensor, positions: tf.Tensor, visible: tf.Tensor, cache: Cache | None = None
    ) -> tuple[tf.Tensor, Cache]:
        """Returns the hidden states, [batch * time, width], and the updated key-value cache.

        `visible` is the attention mask: [batch, time, time], or [1, time, size of the cache].
        """
        inputs = AttentionInputs.of(positions, visible, self.config.frequencies)
        lora = self.lora.factors() if self.lora else [{}] * len(self.blocks)
        x, updated = self.embedding(ids), []
        for i, block in enumerate(self.blocks):
            x, cached = block(x, inputs, cache[i] if cache else None, lora[i])
            updated.append(cached)
        return self.norm(x), updated

    def merge_lora(self) -> None:
        """Adds B @ A to each matrix, so that inference costs nothing extra."""
        for i, factors in enumerate(self.lora.factors() if self.lora else []):
            for name, (a, b) in factors.items():
                self.pretrained.blocks[i][name].assign_add(b @ a)
        self.lora = None


def cross_entropy(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    target_logits = tf.gather(logits, tf.maximum(targets, 0), batch_dims=1)  # UNSCORED is -1.
    return tf.reduce_logsumexp(logits, axis=1) - target_logits


def reply_loss(model: Llama, rows: Rows, training: bool = False) -> Loss:
    """The cross-entropy of the next token. Only the tokens of replies count."""
    # A row holds several chats. `owners` gives each token's chat, so that chats stay apart.
    hidden, _ = model(rows.ids, rows.positions, packed_causal_mask(rows.owners))
    scored = rows.targets != UNSCORED
    # Training keeps one shape, for XLA. Evaluation saves time by leaving out the other tokens.
    if training:
        losses = cross_entropy(model.logits(hidden), tf.reshape(rows.targets, [-1]))
        return Loss(tf.reshape(losses, tf.shape(scored)), scored)
    losses = cross_entropy(model.logits(hidden[tf.reshape(scored, [-1])]), rows.targets[scored])
    return Loss(tf.scatter_nd(tf.where(scored), losses, tf.shape(scored, tf.int64)), scored)


def train(settings: Settings, hardware: devices.Hardware, run: Run) -> None:
    data = load_chats(settings)
    run.start(data)
    identify = partial(Pretrained.identify, settings.pretrained)
    base = run.asset("base.json", identify, parse=partial(Pretrained, settings.pretrained))
    usual = usual_system(data.train).encode()
    run.asset("system.txt", lambda: usual, extend=lambda _: usual)
    chats = with_system(data.train, settings.system)
    reword = Rewording(chats, base, settings.reword) if settings.reword else None
    batch_at, per_epoch = training_rows(
        chats, base.chat_format, settings.max_length, settings.batch_size, settings.seed,
        reword, settings,
    )  # fmt: skip
    total_steps = settings.total_steps(per_epoch)

    with hardware.scope():
        model = Llama(base, settings)
        learning_rate = Trapezoid(settings.learning_rate, total_steps)
        optimizer = keras.optimizers.Adam(learning_rate, beta_2=0.99)
    loss_fn = partial(reply_loss, model, training=True)
    step = hardware.train_step(loss_fn, model, optimizer, clip_norm=1.0)
    bot = PretrainedBot(model, reply_loss, base.chat_format, settings, hardware)

    every = max(math.ceil(total_steps / 5), 20)
    for batch in run.batches(batch_at, step, total_steps, unit="tokens", evaluate_every=every):
        step(batch)
        if run.evaluation_due:
            run.report(bot.score(data.validation, max_pairs=100))

    validation = bot.assess(data.validation, settings.scored_pairs)
    test = bot.assess(data.test, 0 if settings.eval_data else settings.scored_pairs)
    run.finish(validation, test, bot.sample(data.validation), then="--mode=chat")


def load(settings: Settings, run: Run) -> tuple[Llama, Pretrained, str]:
    """Returns the trained model, its base, and the system prompt to chat with."""
    base = run.asset("base.json", parse=partial(Pretrained, settings.pretrained))
    model = Llama(base, settings)
    run.restore(model)
    model.merge_lora()
    return model, base, settings.system or run.asset("system.txt").decode()


def load_bot(settings: Settings, hardware: devices.Hardware, run: Run) -> PretrainedBot:
    with hardware.scope():
        model, base, system = load(settings, run)
    return PretrainedBot(model, reply_loss, base.chat_format, settings, hardware, system)


def evaluate(settings: Settings, hardware: devices.Hardware, run: Run) -> dict[str, float]:
    chats = run.test_split(load_chats)
    scores = load_bot(settings, hardware, run).assess(chats)
    print(to_json(scores))
    return scores


def chat(settings: Settings, hardware: devices.Hardware, run: Run) -> list[Pair]:
    return converse(partial(load_bot(settings, hardware, run).answer, []), settings.transcript)


def serve(settings: Settings, hardware: devices.Hardware, run: Run) -> None:
    bot = load_bot(settings, hardware, run)

    def answer(question: serving.Question) -> serving.Reply:
        return serving.Reply(*bot.stream(question.messages, question.applied_to(settings)))

    serving.serve(answer, settings)


def export_model(settings: Settings, hardware: devices.Hardware, run: Run) -> Path:
    """Writes a folder that transformers loads."""
    with export.scope():
        model, base, system = load(settings, run)
    return base.save(model.pretrained.values(), export.folder(settings), system, settings)


recipe = Recipe(
    Settings,
    {"train": train, "eval": evaluate, "chat": chat, "serve": serve, "export": export_model},
    PRESETS,
)
if __name__ == "__main__":
    recipe.main()
