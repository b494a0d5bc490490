from .replies import Question as Question, Reply as Reply, text_pieces as text_pieces
from .server import serve as serve
from .settings import ServeSettings as ServeSettings
