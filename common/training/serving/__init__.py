"""--mode=serve: a bot behind OpenAI's API and a chat page. Nothing here imports TensorFlow.

A recipe gives `serve` one function, from a `Question` to a `Reply`. `app` reads requests by
`schema`, once `guard` has let them in, and they wait in a `Line` for the thread that has the model.
"""

from typing import TYPE_CHECKING

from common.base import faces

if TYPE_CHECKING:
    from common.training.serving.replies import Question, Reply, text_pieces
    from common.training.serving.server import serve
    from common.training.serving.settings import ServeSettings

__all__ = ["Question", "Reply", "ServeSettings", "serve", "text_pieces"]
__getattr__ = faces.lazily(__name__)
