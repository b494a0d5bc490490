"""--mode=serve: a bot behind OpenAI's API and a chat page. Nothing here imports TensorFlow.

A recipe gives `serve` one function, which turns a `Question` into a `Reply`. `guard` decides who
may connect, `app` has the routes, and `schema` has OpenAI's formats. Requests wait in a
`RequestQueue` for the thread that runs the model.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
