from .classification.batches import shuffled_texts as shuffled_texts
from .classification.encoder import SentenceEncoder as SentenceEncoder
from .classification.loading import (
    KnownTexts as KnownTexts,
    find_columns as find_columns,
    load_texts as load_texts,
)
from .classification.predictor import TextPredictor as TextPredictor
from .classification.scores import describe_scores as describe_scores
from .classification.settings import TextSettings as TextSettings
from .classification.vectors import TextVectors as TextVectors
from .dialogues.bot import Chatbot as Chatbot
from .dialogues.buckets import bucketed as bucketed, each_once as each_once
from .dialogues.chats import (
    Chat as Chat,
    load_chats as load_chats,
    pair_by_pair as pair_by_pair,
    read_chats as read_chats,
    usual_system as usual_system,
    with_system as with_system,
)
from .dialogues.encoded import (
    MAX_SUBWORDS as MAX_SUBWORDS,
    EncodedPairs as EncodedPairs,
    with_prompt_dropout as with_prompt_dropout,
)
from .dialogues.lengths import within_length as within_length
from .dialogues.loading import load_pairs as load_pairs, read_pairs as read_pairs
from .dialogues.search import MutualInformation as MutualInformation, ReplySearch as ReplySearch
from .dialogues.splitting import Pair as Pair
from .dialogues.subwords import (
    END as END,
    PAD as PAD,
    SMALLEST as SMALLEST,
    START as START,
    Subwords as Subwords,
)
from .files.text import read_text as read_text
from .messages import Message as Message
from .pretrained.base_model import Pretrained as Pretrained
from .pretrained.bot import PretrainedBot as PretrainedBot
from .pretrained.chat_format import ChatFormat as ChatFormat, shared_length as shared_length
from .pretrained.config import LlamaConfig as LlamaConfig
from .pretrained.forgetting import Replay as Replay
from .pretrained.packing import (
    UNSCORED as UNSCORED,
    Rows as Rows,
    scoring_rows as scoring_rows,
    training_rows as training_rows,
)
from .pretrained.rewording import Rewording as Rewording
from .pretrained.settings import GenerationSettings as GenerationSettings
from .rows import shuffled_rows as shuffled_rows
from .splits import Splits as Splits, fingerprint as fingerprint
from .tables.decisions import decision_rule as decision_rule
from .tables.defaults import with_automatic_defaults as with_automatic_defaults
from .tables.drift import DriftCheck as DriftCheck
from .tables.features import (
    ADULT_CROSSES as ADULT_CROSSES,
    category_sizes as category_sizes,
    example_features as example_features,
    parse_crosses as parse_crosses,
    parse_widths as parse_widths,
)
from .tables.folds import (
    TableRows as TableRows,
    TrainingData as TrainingData,
    in_folds as in_folds,
    labelled as labelled,
    to_learn_from as to_learn_from,
)
from .tables.heads import Head as Head, head_for as head_for
from .tables.inference import infer_schema as infer_schema
from .tables.labelled import (
    Example as Example,
    load_labelled as load_labelled,
    read_labelled as read_labelled,
)
from .tables.loading import load_tables as load_tables, read_file as read_file
from .tables.names import names_in as names_in
from .tables.predictions import (
    print_checked_predictions as print_checked_predictions,
    print_predictions as print_predictions,
)
from .tables.reading import (
    Table as Table,
    numbers_as_trained as numbers_as_trained,
    require_columns as require_columns,
)
from .tables.schema import (
    AnyFeatures as AnyFeatures,
    Features as Features,
    Numeric as Numeric,
    Schema as Schema,
)
from .tables.serving import RawColumns as RawColumns
from .tables.settings import (
    ColumnSettings as ColumnSettings,
    PredictionSettings as PredictionSettings,
    TableSettings as TableSettings,
    TaskSettings as TaskSettings,
    automatic as automatic,
)
from .tables.targets import (
    Classes as Classes,
    Label as Label,
    Quantity as Quantity,
    Target as Target,
)
from .text.characters import UNKNOWN as UNKNOWN, Characters as Characters
from .text.generation import TextGenerator as TextGenerator, text_signatures as text_signatures
from .text.loading import load_text as load_text
from .text.windows import scoring_windows as scoring_windows
