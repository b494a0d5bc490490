"""An unedited script calls Keras and TensorFlow directly, so that is where it has to be met."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

Wrapper = TypeVar("Wrapper", bound=Callable[..., object])


def around(owner: object, name: str) -> Callable[[Wrapper], Wrapper]:
    """Puts the decorated function in place of `owner.name`, which becomes its first argument."""

    def install(wrapper: Wrapper) -> Wrapper:
        original = getattr(owner, name)

        @functools.wraps(original)  # AutoGraph then leaves it alone, as it does the original.
        def replacement(*arguments: object, **keywords: object) -> object:
            return wrapper(original, *arguments, **keywords)

        setattr(owner, name, replacement)
        return wrapper

    return install


@contextlib.contextmanager
def temporarily(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
