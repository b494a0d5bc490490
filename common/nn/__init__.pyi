from . import decoding as decoding, repeats as repeats
from .attention import EmbeddingShortcut as EmbeddingShortcut, attend as attend
from .bert import Bert as Bert
from .columns import (
    BagOfWords as BagOfWords,
    Buckets as Buckets,
    CategoryEmbeddings as CategoryEmbeddings,
    Crosses as Crosses,
    Curves as Curves,
    Lookup as Lookup,
    NumericEmbeddings as NumericEmbeddings,
    QuantileNormalization as QuantileNormalization,
    Ramps as Ramps,
    SparseLinear as SparseLinear,
)
from .decoding import NEVER as NEVER, Sampling as Sampling
from .dropout import Dropout as Dropout
from .embedding import Embedding as Embedding, OutputLayer as OutputLayer
from .llama import (
    AttentionInputs as AttentionInputs,
    BlockStack as BlockStack,
    Cache as Cache,
    GroupedQueryAttention as GroupedQueryAttention,
    PretrainedLayer as PretrainedLayer,
    RMSNorm as RMSNorm,
    TokenEmbedding as TokenEmbedding,
)
from .members import (
    Ensemble as Ensemble,
    MemberDense as MemberDense,
    MemberSequential as MemberSequential,
    TemperatureScaling as TemperatureScaling,
)
from .metrics.binary import (
    binary_metrics as binary_metrics,
    by_group as by_group,
    groups_in_words as groups_in_words,
)
from .metrics.pictures import heat_map as heat_map
from .metrics.replies import reply_metrics as reply_metrics
from .multiplication import Dense as Dense, matmul as matmul
from .neighbours import NearestExamples as NearestExamples
from .ngrams import NGramEmbedding as NGramEmbedding, NGrams as NGrams
from .noise import normal_noise as normal_noise
from .recomputation import in_chunks as in_chunks, keep as keep
from .recurrent import GRU as GRU, LSTM as LSTM, OutputScale as OutputScale, Stack as Stack
from .repeats import (
    CopyGate as CopyGate,
    RepeatEmbedding as RepeatEmbedding,
    updated_history as updated_history,
)
from .schedules import Trapezoid as Trapezoid
