"""Threads of posts in which each post names its parent, like ConvoKit's utterances."""

from collections.abc import Mapping
from typing import NamedTuple

from common.data.dialogues.conversation import Conversation


class Post(NamedTuple):
    text: str
    parent: str | None
    thread: str | None


def of(posts: Mapping[str, Post]) -> list[Conversation]:
    threads: dict[str, Conversation] = {}
    roots: dict[str, str] = {}
    for id_, (said, parent, thread) in posts.items():
        if parent is not None:
            prompt = posts[parent].text if parent in posts else None
            thread = _root(id_, posts, roots) if thread is None else thread
            threads.setdefault(thread, Conversation([])).exchanges.append((prompt, said))
    return list(threads.values())


def _root(id_: str, posts: Mapping[str, Post], known: dict[str, str]) -> str:
    """Returns the ID of a thread's first post. `known` caches the results."""
    path = set()
    while id_ not in known and id_ not in path:
        path.add(id_)
        parent = posts[id_].parent if id_ in posts else None
        id_ = id_ if parent is None else parent
    root = known.get(id_, id_)
    known.update(dict.fromkeys(path, root))
    return root
