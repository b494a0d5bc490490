"""Decodes a reply from an encoder and a decoder, in graph ops so that it can be exported."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from common.base.backend import Nest, keras, tf
from common.data.dialogues.subwords import END, PAD, START, Subwords
from common.nn import decoding
from common.nn.decoding import NEVER, Sampling


@dataclass(frozen=True)
class MutualInformation:
    """Reranks by maximum mutual information (the MMI-antiLM objective of Li et al., 2016).

    The most likely reply to almost any prompt is "I don't know". So each subword is scored by
    log p(subword | prompt) - weight * log p(subword), which penalizes replies that would suit any
    prompt. Both terms come from one model, which must be trained `with_prompt_dropout`.
    """

    weight: float
    plausible: float = 0.2  # A subword gains only if it is this likely, relative to the best one.

    def scores(
        self, prompted: tf.Tensor, unprompted: tf.Tensor, prompt: tf.Tensor, subwords: Subwords
    ) -> tf.Tensor:
        """`prompted` and `unprompted` are log probabilities, [beams, vocabulary]."""
        # Give no bonus for an implausible subword, for inventing a word, or for echoing the prompt.
        threshold = tf.reduce_max(prompted, axis=1, keepdims=True) + math.log(self.plausible)
        in_prompt = tf.reduce_any(prompt[:, None] == tf.range(len(subwords)), axis=0)
        prior = tf.where(in_prompt, tf.maximum(unprompted, prompted), unprompted)
        bonus = tf.where((prompted >= threshold) & ~subwords.mid_word, -prior, 0.0)
        return prompted + self.weight * bonus


@dataclass(frozen=True)
class ReplySearch:
    """Beam search, or sampling, for the reply to a prompt. A reply is never empty.

    `model.encoder(prompts)` returns the attention memory, its mask and the decoder's first state.
    `model.decoder(ids, memory, mask, state)` returns the logits, the attention and the next state.
    """

    model: keras.Model
    subwords: Subwords
    max_length: int
    beam_width: int = 1
    length_penalty: float = 0.0
    no_repeat_ngram: int = 0  # A reply never repeats an n-gram of this length. 0 allows repeats.
    rerank: MutualInformation | None = None

    def reply(self, prompt: tf.Tensor, sampling: Sampling | None = None) -> tf.Tensor:
        """Maps the ids of a prompt to the ids of its reply."""
        prompt = tf.concat([[START], prompt[-self.max_length :]], 0)
        advance, state = self._start(prompt)
        width = self.beam_width
        if sampling:
            seed, temperature, _, top_p = sampling
            advance, width = decoding.sampling(advance, seed, temperature, top_p), 1
        return decoding.beam_search(
            advance, state, START, END, self.max_length, width, self.length_penalty
        )

    def signature(self, sampling: Sampling) -> Callable[[tf.Tensor], Nest]:
        """Returns `reply` as a function for `export.save`. At temperature 0, it searches."""

        @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)], autograph=False)
        def reply(prompt: tf.Tensor) -> dict[str, tf.Tensor]:
            return {"reply": self.reply(prompt, sampling if sampling.temperature else None)}

        return reply

    def _start(self, prompt: tf.Tensor) -> tuple[decoding.Advance, Nest]:
        """Returns the function that scores the next subwords, and its first state.

        For reranking, each beam takes two rows of the decoder's batch: one with the prompt, and
        one with a blank prompt. A state is therefore [beams, rows, size].
        """
        rerank = self.rerank if self.rerank and self.rerank.weight > 0 else None
        prompts = [prompt, tf.where(prompt == START, START, PAD)] if rerank else [prompt]
        rows = len(prompts)
        memory, mask, first = self.model.encoder(tf.stack(prompts))

        def by_beam(state: Nest) -> Nest:
            return tf.nest.map_structure(lambda x: tf.reshape(x, [-1, rows, x.shape[1]]), state)

        def advance(said: tf.Tensor, state: Nest) -> tuple[tf.Tensor, Nest]:
            beams = tf.shape(said)[0]
            # With a known length of 1, the decoder takes a single step and needs no loop.
            ids = tf.ensure_shape(tf.repeat(said[:, -1:], rows, axis=0), [None, 1])
            state = tf.nest.map_structure(lambda x: tf.reshape(x, [-1, x.shape[2]]), state)
            memories, masks = tf.tile(memory, [beams, 1, 1]), tf.tile(mask, [beams, 1])
            logits, _, state = self.model.decoder(ids, memories, masks, state)
            log_probs = tf.nn.log_softmax(tf.cast(logits[:, 0], tf.float32))
            scores = log_probs[::rows]
            scores = tf.where(self._forbidden(said, scores), NEVER, scores)
            if rerank:
                scores = rerank.scores(scores, log_probs[1::rows], prompt, self.subwords)
            return scores, by_beam(state)

        return advance, by_beam(first)

    def _forbidden(self, said: tf.Tensor, log_probs: tf.Tensor) -> tf.Tensor:
        """Marks the subwords that may not follow `said`, [beams, vocabulary]."""
        subwords = self.subwords
        repeated = decoding.repeats(said, self.no_repeat_ngram, len(subwords))
        # A reply may start with a lone space if the model is sure, as it is before a rare letter.
        nothing_said = tf.reduce_all(tf.gather(subwords.blank, said), axis=1, keepdims=True)
        sure = (log_probs > math.log(0.9)) & (tf.range(len(subwords)) != END)
        empty = subwords.blank & nothing_said & ~sure  # END counts as blank.
        return repeated | empty | subwords.unspeakable
