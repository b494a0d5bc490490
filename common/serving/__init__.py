"""--mode=serve: a bot behind OpenAI's API and a chat page. Nothing here imports TensorFlow.

A recipe gives `serve` one function, from a `Question` to a `Reply`. `app` reads requests by
`schema`, once `guard` has let them in, and they wait in a `Line` for the thread that has the model.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
