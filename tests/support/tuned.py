"""The finetune recipe's model, as if it had been trained, for comparisons with other programs."""

import itertools
from dataclasses import replace

import huggingface_hub.constants
import numpy as np
import pytest

from common import devices, tf
from common.data import Message, Pretrained, PretrainedBot
from common.hardware.graphs import graph_of
from recipes import finetune

MESSAGES = [
    *(Message("system", "Be brief."), Message("user", "Is Zoë's tea 2.50?")),
    *(Message("assistant", "Yes. 🙂"), Message("user", "And the jam?")),
]


def opened(name):
    return Pretrained(str(name), Pretrained.identify(str(name)))


def default_model():
    """Returns its folder. It is downloaded, unless it is in the cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        patch.delenv("HF_HUB_OFFLINE")
        return opened(finetune.Settings.pretrained).folder


def as_json(messages):
    return [message._asdict() for message in messages]


class Tuned:
    """`change` is the standard deviation of LoRA's random B matrices."""

    def __init__(self, folder, change=0.02, system="", xla=False, **flags):
        self.base, self.settings = opened(folder), finetune.Settings(rank=2, **flags)
        self.model, self.format = finetune.Llama(self.base, self.settings), self.base.chat_format
        random = np.random.default_rng(0)
        for lora in self.model.lora.values():
            lora.a.assign(random.normal(0, lora.a.shape[2] ** -0.5, lora.a.shape))
            lora.b.assign(random.normal(0, change, lora.b.shape))
        cpu = ("CPU:0",)
        hardware = replace(devices.Hardware(tf.distribute.get_strategy(), cpu, cpu), xla=xla)
        self.bot = PretrainedBot(
            self.model, finetune.reply_loss, self.format, self.settings, hardware, system
        )

    def logits(self, ids):
        """Those of the last ten tokens, computed with no cache."""
        model, order = self.model, np.arange(len(ids), dtype=np.int32)[None]
        compute = graph_of(lambda ids: model.logits(model(ids, order, 0 * order)[0][-10:]))
        return compute(np.int32([ids])).numpy()

    def greedy_ids(self, prompt, count):
        tokens = self.bot.generator.tokens(prompt, self.settings)
        return list(itertools.islice((token for token in tokens if token is not None), count))

    def reply(self, messages):
        return "".join(filter(None, self.bot.stream(messages, self.settings).pieces))

    def export(self, target, export_format="transformers"):
        settings = replace(self.settings, export_format=export_format)
        merged = self.model.pretrained.merged({k: v.update for k, v in self.model.lora.items()})
        return self.base.save(merged, target, self.bot.system, settings)
