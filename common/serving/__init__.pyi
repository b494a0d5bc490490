from .replies import Question as Question, Reply as Reply, text_pieces as text_pieces
from .request_queue import ContextLengthExceeded as ContextLengthExceeded
from .server import serve as serve
from .settings import ServeSettings as ServeSettings
