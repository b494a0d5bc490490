import numpy as np

from common.nn import repeats


def by_hand(row, place, lookback):
    """The length of the longest ending that an earlier place shares."""

    def shared(earlier):
        pairs = zip(row[place::-1], row[earlier::-1], strict=False)
        return next((n for n, (a, b) in enumerate(pairs) if a != b), earlier + 1)

    return min(max(map(shared, range(place - lookback, place))), repeats.LONGEST)


def test_the_longest_repeat_is_found_and_what_followed_it():
    history = np.random.default_rng(0).integers(1, 4, (3, 300))
    history[0, 280:] = history[0, 200:220]
    length, next_id = (part.numpy() for part in repeats.find(history, 100))
    for row, lengths, next_ids in zip(history, length, next_id, strict=True):
        for place, n, guess in zip(range(100, 300), lengths, next_ids, strict=True):
            assert n == by_hand(row, place, 100)
            continued = bytes([*row[place - n + 1 : place + 1], guess])
            assert continued in bytes(row[: place + 1].tolist())
    assert length[0, -1] == repeats.LONGEST


def test_the_nearest_of_equal_repeats_wins():
    phrase = list(range(10, 30))
    found = repeats.find(np.array([[*phrase, 1, *phrase, 2, *phrase]]), 61)
    assert found.next_id.numpy().tolist() == [[2]]
