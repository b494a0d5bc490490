"""Picking flags out of a command line, for code that cannot parse all of it."""

from collections.abc import Collection, Sequence

from absl import flags as absl_flags

from common.base.errors import UserError


def flag_name(word: str) -> str:
    """`data` for `--data=x`, `--data` and `-data`. It is empty if the word is not a flag."""
    return word.lstrip("-").partition("=")[0] if word.startswith("-") else ""


def wants_help(words: Sequence[str]) -> bool:
    return not {"-h", "-help", "--help", "--helpfull", "--helpshort"}.isdisjoint(words)


def expanded(words: Sequence[str]) -> list[str]:
    """Replaces each --flagfile with its contents."""
    try:
        return absl_flags.FlagValues().read_flags_from_files(list(words))
    except absl_flags.Error as error:
        raise UserError(str(error)) from None


def split(words: Sequence[str], names: Collection[str]) -> tuple[list[str], list[str]]:
    """Returns the named flags, which all take a value, as --name=value, and the other words."""
    named, others, rest = [], [], iter(words)
    for word in rest:
        if flag_name(word) in names:
            named.append(word if "=" in word else f"{word}={next(rest, '')}")
        else:
            others.append(word)
    return named, others


def value(words: Sequence[str], *names: str) -> str:
    """The last value given for a flag with any of these names, or an empty string."""
    return ["", *split(words, names)[0]][-1].partition("=")[2]
