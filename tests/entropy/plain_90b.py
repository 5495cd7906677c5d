"""SP 800-90B's repeats and predictors, written the slow and obvious way, as an oracle."""

from collections import Counter, defaultdict
from math import comb


def repeats(s):
    """Return the best per-symbol chances of the t-tuple and LRS estimates, and v."""
    tuples, collisions, w = [], [], 1
    while True:
        counts = Counter(s[i : i + w] for i in range(len(s) - w + 1)).values()
        if max(counts, default=0) < 2:
            return max(tuples, default=None), max(collisions, default=None), w - 1
        if max(counts) >= 35:
            tuples.append((max(counts) / (len(s) - w + 1)) ** (1 / w))
        else:
            pairs = sum(comb(count, 2) for count in counts)
            collisions.append((pairs / comb(len(s) - w + 1, 2)) ** (1 / w))
        w += 1


def _race(rounds, silence_ends_streak=True):
    scores, leader, correct, streak, longest, played = Counter(), 0, 0, 0, 0, 0
    for guesses, value in rounds:
        played += 1
        guess = guesses[leader] if leader < len(guesses) else None
        if guess == value:
            correct, streak = correct + 1, streak + 1
        elif guess is not None or silence_ends_streak:
            streak = 0
        longest = max(longest, streak)
        for player, guess in enumerate(guesses):
            if guess == value:
                scores[player] += 1
                if scores[player] >= scores[leader]:
                    leader = player
    return {"C": correct, "r": longest + 1, "N": played}


def _commonest(followers):
    return max(followers, key=lambda value: (followers[value], value))


def multi_mcw(s):
    def mode(window):
        return max(set(window), key=lambda value: (window.count(value), window.rindex(value)))

    return _race(
        ([mode(s[i - w : i]) for w in (63, 255, 1023, 4095) if i >= w], s[i])
        for i in range(63, len(s))
    )


def lag(s):
    return _race((s[max(0, i - 128) : i][::-1], s[i]) for i in range(1, len(s)))


def multi_mmc(s):
    def rounds():
        table = defaultdict(Counter)
        for i in range(2, len(s)):
            guesses, orders = [], range(1, min(16, i - 1) + 1)
            for d in orders:
                table[s[i - 1 - d : i - 1]][s[i - 1]] += 1
            for d in orders:
                if s[i - d : i] not in table:
                    break
                guesses.append(_commonest(table[s[i - d : i]]))
            yield guesses, s[i]

    return _race(rounds(), silence_ends_streak=False)


def lz78y(s):
    def rounds():
        table = {}
        for i in range(16, len(s)):
            guess, most = None, 0
            for j in range(16, 0, -1):
                if followers := table.get(s[i - j : i]):
                    if max(followers.values()) > most:
                        guess, most = _commonest(followers), max(followers.values())
                    followers[s[i]] += 1
                elif len(table) < 65536:
                    table[s[i - j : i]] = Counter([s[i]])
            if i > 16:
                yield [guess], s[i]

    return _race(rounds())
