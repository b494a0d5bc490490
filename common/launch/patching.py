"""An unedited script calls Keras and TensorFlow directly, so the launcher wraps their functions."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator


def wrap(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    """Replaces `owner.name` with `wrapper`, which gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)  # AutoGraph then skips it, as it skips the original.
    def replacement(*arguments: object, **keywords: object) -> object:
        return wrapper(original, *arguments, **keywords)

    # Keras reads a layer's arguments with `getfullargspec`, which does not look through `wraps`.
    with contextlib.suppress(ValueError):  # A compiled function may have no signature.
        vars(replacement)["__signature__"] = inspect.signature(original)
    setattr(owner, name, replacement)


def preceded_by(action: Callable[[], object]) -> Callable[..., object]:
    """A wrapper that calls `action`, and then the original."""

    def wrapper(original: Callable, /, *arguments: object, **keywords: object) -> object:
        action()
        return original(*arguments, **keywords)

    return wrapper


@contextlib.contextmanager
def temporarily(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
