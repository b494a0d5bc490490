"""Fine-tunes a pretrained language model on the replies in your dialogues, with LoRA.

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
from common.data import GenerationSettings, LlamaConfig, Pair, Pretrained, PretrainedBot
from common.data import UNSCORED, Replay, Rewording, Rows
from common.data import load_chats, training_rows, usual_system, with_system
from common.nn import AttentionInputs, BlockStack, Cache, in_chunks, keep
from common.nn import GroupedQueryAttention, PretrainedLayer, RMSNorm, TokenEmbedding, Trapezoid


@dataclass(frozen=True)
class Settings(GenerationSettings, serving.ServeSettings):
    """Flags of the fine-tuned chatbot."""

    pretrained: str = flag(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "Hugging Face name or folder of a Llama, Mistral, Qwen2 or Qwen3 model.", path=True,
    )  # fmt: skip
    tuning: str = flag(
        "lora", "Train only LoRA's matrices, or all weights. adapters is another name for lora.",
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
    replay: float = flag(
        0.2, "Fraction of training spent on general chats, so that the model does not forget.",
        low=0, high=0.9, fixed=True, inherited=False,
    )  # fmt: skip
    scored_pairs: int = flag(
        400, "Number of pairs per split in the final evaluation. 0 uses all of them.",
        low=0, high=10**9, inherited=False,
    )  # fmt: skip

    batch_size: int = 2
    learning_rate: float = 0.0002
    train_steps: int = 150
    train_epochs: float = 60  # Only a small data set reaches this limit first.


PRESETS: dict[str, dict[str, float | str]] = {
    "plain": {"reword": 0.0, "replay": 0.0},  # This turns off the lines marked "Improvement".
    "gpu": {
        "pretrained": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "batch_size": 8,
        "accumulate": 4,  # Two rows at a time should fit a 16 GB GPU, even at 4,096 tokens each.
        "replay": 0.05,
        "learning_rate": 0.0001,
        "train_steps": 2000,
        "train_epochs": 60,
        "scored_pairs": 0,
    },
}

# The pretrained weights by role, such as "mlp_in". Block weights are stacked as [blocks, ...].
Weights = dict[str, keras.Variable]


class LoRA(PretrainedLayer):
    """Low-rank adaptation (Hu et al., 2021): a frozen matrix W acts as W + SCALE * B @ A.

    B starts at zero, so training starts from the pretrained model.
    """

    TARGETS = ("attention_in", "attention_out", "mlp_in", "mlp_out")  # qkv, o, gate_up and down.
    SCALE = 8.0  # The paper's alpha / rank. At 8, one learning rate suits LoRA and full tuning.

    def __init__(self, role: str, matrix: keras.Variable, rank: int):
        super().__init__(name="lora")
        blocks, outputs, inputs = matrix.shape
        normal = keras.initializers.RandomNormal(stddev=inputs**-0.5)
        self.a = self.add_weight((blocks, rank, inputs), normal, name=f"{role}_a")
        self.b = self.add_weight((blocks, outputs, rank), "zeros", name=f"{role}_b")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return self.multiply(self.SCALE * self.multiply(x, self.a), self.b)

    def update(self, block: int) -> tf.Tensor:  # The paper's delta W, which an export adds to W.
        return self.SCALE * self.b[block] @ self.a[block]


class Linear(PretrainedLayer):
    """Multiplies by a pretrained matrix, then adds its bias and its LoRA, if it has them."""

    def __init__(self, role: str, weights: Weights, lora: dict[str, LoRA]):
        super().__init__()
        self.matrix, self.bias = weights[role], weights.get(f"{role}_bias")  # Qwen2 has a bias.
        self.lora = lora.get(role)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        y = self.multiply(x, self.matrix)
        if self.bias is not None:
            y += self.read(self.bias)
        return y + self.lora(x) if self.lora else y


class Attention(PretrainedLayer):
    """Self-attention with rotary position embeddings. One matrix gives queries, keys and values."""

    def __init__(self, config: LlamaConfig, weights: Weights, lora: dict[str, LoRA]):
        super().__init__()
        self.heads = config.heads, config.key_heads, config.key_heads
        self.width = config.head_width
        self.qkv = Linear("attention_in", weights, lora)
        self.query_norm = self.key_norm = None
        if "query_norm" in weights:  # Qwen3 normalizes each head.
            self.query_norm = RMSNorm(weights["query_norm"], config.epsilon)
            self.key_norm = RMSNorm(weights["key_norm"], config.epsilon)
        self.attend = GroupedQueryAttention(config.window)  # Mistral may have a sliding window.
        self.out = Linear("attention_out", weights, lora)

    def call(self, x: tf.Tensor, inputs: AttentionInputs, cached: Cache) -> tuple[tf.Tensor, Cache]:
        # `keep` stores a value for the backward pass, which recomputes all the other values.
        heads = tf.reshape(keep(self.qkv(x)), [-1, sum(self.heads), self.width])
        queries, keys, values = tf.split(heads, self.heads, axis=1)
        if self.query_norm and self.key_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        x, cached = self.attend(queries, keys, values, inputs, cached)
        return keep(self.out(keep(x))), cached


class MLP(PretrainedLayer):
    """The feed-forward network, with SwiGLU (Shazeer, 2020). Its first two matrices are fused."""

    def __init__(self, weights: Weights, lora: dict[str, LoRA]):
        super().__init__()
        self.gate_up, self.down = Linear("mlp_in", weights, lora), Linear("mlp_out", weights, lora)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        gate, up = map(keep, tf.split(self.gate_up(x), 2, axis=1))
        silu = gate * tf.sigmoid(gate)
        return self.down(silu * up)


class Block(PretrainedLayer):
    def __init__(self, config: LlamaConfig, weights: Weights, lora: dict[str, LoRA]):
        super().__init__()
        self.attention_norm = RMSNorm(weights["attention_norm"], config.epsilon)
        self.attention = Attention(config, weights, lora)
        self.mlp_norm = RMSNorm(weights["mlp_norm"], config.epsilon)
        self.mlp = MLP(weights, lora)

    def call(self, x: tf.Tensor, inputs: AttentionInputs, cached: Cache) -> tuple[tf.Tensor, Cache]:
        attended, cached = self.attention(self.attention_norm(x), inputs, cached)
        x += attended
        return x + self.mlp(self.mlp_norm(x)), cached


class Llama(keras.Model):
    def __init__(self, base: Pretrained, settings: Settings):
        super().__init__(autocast=False)
        self.config = config = base.config
        # Frozen weights are not among the model's variables, so checkpoints hold only LoRA's.
        self.pretrained = base.variables(trainable=settings.tuning == "full")
        weights = self.pretrained.by_role
        targets = () if settings.tuning == "full" else LoRA.TARGETS
        self.lora = {role: LoRA(role, weights[role], settings.rank) for role in targets}
        self.embedding = TokenEmbedding(weights["embedding"])
        # One Block runs config.layers times, each time with the next slice of the weights.
        self.blocks = BlockStack(Block(config, weights, self.lora), config.layers)
        self.norm = RMSNorm(weights["norm"], config.epsilon)
        self.logits = Linear("head", weights, self.lora)
        self.built = True

    def call(
        self, ids: tf.Tensor, positions: tf.Tensor, owners: tf.Tensor, cache: Cache = None
    ) -> tuple[tf.Tensor, Cache]:
        """Returns the hidden states, [batch * time, width], and the updated key-value cache.

        A row holds several chats. `owners` gives each token's chat, so that chats stay apart.
        """
        inputs = AttentionInputs.of(positions, owners, cache, self.config.frequencies)
        x, cache = self.blocks(self.embedding(ids), inputs, cache)
        return self.norm(x), cache

    def undo_tuning(self) -> None:
        self.pretrained.reload()
        for lora in self.lora.values():
            lora.b.assign(tf.zeros(lora.b.shape))


def reply_loss(model: Llama, rows: Rows, training: bool = False) -> Loss:
    """The cross-entropy of the next token. Only the tokens of replies count."""

    def cross_entropy(hidden: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        logits = model.logits(hidden)
        of_target = tf.gather(logits, tf.maximum(targets, 0), batch_dims=1)  # UNSCORED is -1.
        return tf.reduce_logsumexp(logits, axis=1) - of_target

    hidden, _ = model(rows.ids, rows.positions, rows.owners)
    scored = rows.targets != UNSCORED
    # Logits are large, so they are computed for 512 tokens at a time.
    if training:  # XLA needs a fixed shape, so training also computes the unscored tokens.
        losses = in_chunks(cross_entropy, 512, hidden, tf.reshape(rows.targets, [-1]))
        return Loss(tf.reshape(losses, tf.shape(scored)), scored)
    losses = in_chunks(cross_entropy, 512, hidden[tf.reshape(scored, [-1])], rows.targets[scored])
    return Loss(tf.scatter_nd(tf.where(scored), losses, tf.shape(scored, tf.int64)), scored)


def train(settings: Settings, hardware: devices.Hardware, run: Run) -> None:
    data = load_chats(settings)
    run.start(data)
    base = Pretrained.of_run(settings, hardware, run)
    usual = usual_system(data.train).encode()  # --mode=chat uses this system prompt by default.
    stored = run.asset("system.txt", lambda: usual, extend=lambda _: usual)
    chats, system = with_system(data.train, settings.system), settings.system or stored.decode()
    batch_at, per_epoch = training_rows(
        chats, base.chat_format, settings.max_length, settings.batch_size, settings.seed,
        settings=settings,
        reword=Rewording(chats, base, settings.reword) if settings.reword else None,  # Improvement.
        mix=Replay(chats, settings.replay) if settings.replay else None,  # Improvement.
    )  # fmt: skip
    total_steps = settings.total_steps(per_epoch)

    with hardware.scope():
        model = Llama(base, settings)
        learning_rate = Trapezoid(settings.learning_rate, total_steps)
        optimizer = keras.optimizers.Adam(learning_rate, beta_2=0.99)
    loss_fn = partial(reply_loss, model, training=True)
    step = hardware.train_step(loss_fn, model, optimizer, clip_norm=1.0)
    bot = PretrainedBot(model, reply_loss, base.chat_format, settings, hardware, system)

    every = max(math.ceil(total_steps / 5), 20)
    for batch in run.batches(batch_at, step, total_steps, unit="tokens", evaluate_every=every):
        step(batch)
        if run.evaluation_due:
            run.report(bot.score(data.validation, max_pairs=100))

    tuned, sample = bot.examine(data, settings.scored_pairs), bot.sample(data.validation)
    model.undo_tuning()  # This lets us score the base model. The checkpoint does not change.
    results, summary = tuned.compare_with_base(bot.examine(data, settings.scored_pairs))
    run.finish(tuned.validation, tuned.test, f"{sample}\n\n{summary}", "--mode=chat", more=results)


def load(settings: Settings, hardware: devices.Hardware, run: Run) -> tuple[Llama, Pretrained, str]:
    """Returns the model, its base, and the system prompt to chat with."""
    base = Pretrained.of_run(settings, hardware, run)
    model = Llama(base, settings)
    if settings.checkpoint != "base":
        run.restore(model)
    usual = run.asset("system.txt").decode() if run.folder.is_trained() else ""
    return model, base, settings.system or usual


def load_bot(settings: Settings, hardware: devices.Hardware, run: Run) -> PretrainedBot:
    with hardware.scope():
        model, base, system = load(settings, hardware, run)
    return PretrainedBot(model, reply_loss, base.chat_format, settings, hardware, system)


def evaluate(settings: Settings, hardware: devices.Hardware, run: Run) -> dict[str, float]:
    has_split = run.folder.is_trained() or settings.eval_data  # The base model needs no run.
    chats = run.test_split(load_chats) if has_split else load_chats(settings).test
    scores = load_bot(settings, hardware, run).assess(chats)
    print(to_json(scores))
    return scores


def chat(settings: Settings, hardware: devices.Hardware, run: Run) -> list[Pair]:
    return converse(partial(load_bot(settings, hardware, run).answer, []), settings.transcript)


def serve(settings: Settings, hardware: devices.Hardware, run: Run) -> None:
    bot = load_bot(settings, hardware, run)

    def answer(question: serving.Question) -> serving.Reply:
        return serving.Reply(*bot.stream(question.messages, question.applied_to(settings)))

    serving.serve(answer, settings, recent=bot.recent)


def export_model(settings: Settings, hardware: devices.Hardware, run: Run) -> Path:
    with export.scope():
        model, base, system = load(settings, hardware, run)
        merged = model.pretrained.merged({role: lora.update for role, lora in model.lora.items()})
        return base.save(merged, export.folder(settings), system, settings)


modes = {"train": train, "eval": evaluate, "chat": chat, "serve": serve, "export": export_model}
recipe = Recipe(Settings, modes, PRESETS)
if __name__ == "__main__":
    recipe.main()
