"""Predictors that learn what follows each context: sections 6.3.9 and 6.3.10.

Bits have so few contexts that a context is its own index. Larger alphabets need hashing.
"""

import numpy as np
from numpy.typing import NDArray

from entropy._bits import Bytes, spans
from entropy._jit import Kernel
from entropy.sp800_90b.scoreboard import (
    ONES,
    ROUNDS,
    Flags,
    Scoreboard,
    prediction_estimate,
    record,
    score_sheet,
)
from entropy.sp800_90b.sequence import Estimate, Symbols

Table = NDArray[np.int32]

_ORDERS = 16
_MMC_PAIRS = 100_000
_LZ78Y_CONTEXTS = 65_536
_SLOTS = 1 << 18  # Of a hash table, which is thus never half full.
_SPREAD = 0x9E3779B1  # 2³² over the golden ratio, for multiplicative hashing.


def multi_mmc(s: Symbols) -> Estimate | None:
    """Section 6.3.9: guess the commonest follower, under Markov models of order 1 to 16."""
    if len(s) < 4:
        return None
    # As in the reference program, a round with no guess does not end a streak.
    board = Scoreboard(s, _ORDERS)
    if s.k == 2:
        table, room = np.zeros(2 << _ORDERS, np.int32), _MMC_PAIRS
        for start, stop in spans(0, len(s), ROUNDS):
            hits, silent = score_sheet(_ORDERS, stop - start), score_sheet(_ORDERS, stop - start)
            room = _mmc_bits.for_bits(s.bits)(
                s.values, start // 8, -(-stop // 8), table, room, hits, silent
            )
            board.play(hits, silent)
        return board.estimate(len(s) - 2)
    hits, silent = score_sheet(_ORDERS, len(s)), score_sheet(_ORDERS, len(s))
    known, right = np.zeros((2, len(s)), np.bool_)
    contexts = s.values.astype(np.int32)
    for order in range(1, _ORDERS + 1):
        known[:] = False
        slots = np.zeros((_SLOTS, 2), np.int32)
        counts, best = np.zeros(_MMC_PAIRS, np.int32), np.zeros(_MMC_PAIRS, np.int64)
        _mmc.for_bits(s.bits)(s.values, order, contexts, slots, counts, best, known, right)
        record(hits[order - 1], right)
        record(silent[order - 1], ~known)
        if order > 1:  # An order guesses only if all below it do.
            silent[order - 1] |= silent[order - 2]
    board.play(hits & ~silent, silent)
    return board.estimate(len(s) - 2)


@Kernel
def _mmc_bits(
    packed: Bytes, start: int, stop: int, table: Table, room: int, hits: Bytes, silent: Bytes
) -> int:
    """Run all orders over a range of bytes, and return the room left in the highest.

    No other order has enough pairs to fill its table. A context's entry is at its bits with
    a 1 before them, and is four times (ones − zeros), plus a flag per admitted follower.
    """
    recent = packed[start - 2] * 256 + packed[start - 1] if start else 0
    for i in range(start, stop):
        byte = packed[i] & 255
        recent = ((recent << 8) + byte) & 0xFFFFFF
        for order in range(1, _ORDERS + 1):
            top, guesses, unknown = 1 << order, 0, 0
            for place in range(7, -1, -1):
                slot = ((recent >> place + 1) & (top - 1) | top) & 0x1FFFF
                entry, bit = table[slot], (byte >> place) & 1
                guesses += guesses + (entry >= 0)
                if order < _ORDERS and entry & 3 == 3:
                    table[slot] = entry + 8 * bit - 4
                    continue
                unknown |= (entry == 0) << place
                admitted = (entry >> bit) & 1
                if room > 0 or order < _ORDERS:
                    if 8 * i + 7 - place >= order:
                        room -= (1 - admitted) * (order == _ORDERS)
                        table[slot] = (entry + 8 * bit - 4) | (bit + 1)
                else:
                    table[slot] = entry + (8 * bit - 4) * admitted
            hits[order - 1, i - start] = (guesses ^ byte | unknown) ^ 255
            silent[order - 1, i - start] = unknown
    return room


@Kernel
def _mmc(
    values: Bytes,
    order: int,
    contexts: Table,
    slots: Table,
    counts: Table,
    best: NDArray[np.int64],
    known: Flags,
    right: Flags,
) -> None:
    """Run one order. `contexts[i]` numbers the context that ends at i, or is −1.

    A (context, symbol) pair is a context of the next order, so the pairs' numbers are left
    in `contexts`. A pair that found no room comes too late for the next order's table too.
    """
    if order > len(values):
        return
    size, context = 0, contexts[order - 1]
    for i in range(order, len(values)):
        pair, value = -1, values[i]
        if context >= 0:
            known[i] = best[context] > 0
            right[i] = best[context] & 255 == value
            key = (context << 8) + value + 1
            slot = (key * _SPREAD >> 14) & (_SLOTS - 1)
            while slots[slot, 0] != key and slots[slot, 0] != 0:
                slot = (slot + 1) & (_SLOTS - 1)
            if slots[slot, 0] == 0 and size < _MMC_PAIRS:
                slots[slot, 0] = key
                slots[slot, 1] = size
                size += 1
            if slots[slot, 0] == key:
                pair = slots[slot, 1]
                counts[pair] += 1
                standing = (counts[pair] << 8) + value  # A tie goes to the larger symbol.
                if standing > best[context]:
                    best[context] = standing
        context = contexts[i]
        contexts[i] = pair


def lz78y(s: Symbols) -> Estimate | None:
    """Section 6.3.10: guess the follower seen most often after any recent context."""
    rounds = len(s) - _ORDERS - 1
    if rounds < 2:
        return None
    if s.k == 2:
        board, hits = Scoreboard(s, 1), score_sheet(1, len(s))
        _lz78y_bits.for_bits(s.bits)(s.values, hits[0], *np.zeros((3, 4), np.int32))
        board.play(hits)
        return board.estimate(rounds)
    nodes = min(_LZ78Y_CONTEXTS, _ORDERS * len(s)) + _ORDERS + 1
    correct, longest = _lz78y.for_bits(s.bits)(
        s.values,
        np.zeros((_SLOTS, 2), np.int32),
        np.zeros((s.k, nodes), np.int32),
        np.zeros(nodes, np.int64),
        np.zeros(_ORDERS, np.int64),
    )
    return prediction_estimate(correct, rounds, longest, s.k)


@Kernel
def _lz78y_bits(packed: Bytes, hits: Bytes, counts: Table, first: Table, varied: Table) -> None:
    """For bits the dictionary reduces to three numbers per (last bit, follower) pair.

    No context counts a follower more often than its last bit alone does. So a longer one
    matters only in a tie, and only if every occurrence of that pair came after it. The
    size limit never decides this: bits that still lack a pair have too few contexts.
    """
    for i in range(_ORDERS // 8, len(packed)):
        byte, history = packed[i] & 255, packed[i - 2] * 256 + packed[i - 1]
        after_zero, after_one = counts[1] - counts[0], counts[3] - counts[2]
        settled = varied[0] & varied[1] & varied[2] & varied[3] & 2
        if settled and abs(after_zero) > 8 and abs(after_one) > 8:
            # No tie can arise within this byte, so its eight rounds are played at once.
            before = ((history << 7) + (byte >> 1)) & 255
            hits[i] = (before * (after_one > 0) | (before ^ 255) * (after_zero > 0)) ^ byte ^ 255
            counts[0] += ONES[(before | byte) ^ 255]
            counts[1] += ONES[(before ^ 255) & byte]
            counts[2] += ONES[before & (byte ^ 255)]
            counts[3] += ONES[before & byte]
            continue
        for place in range(7, -1, -1):
            bit, zero = (byte >> place) & 1, (history & 1) * 2
            hit = (counts[zero + 1] > counts[zero]) == bit
            if counts[zero + 1] == counts[zero]:
                # The lowest set bit marks where the context stops matching every occurrence.
                for_zero = varied[zero] | (first[zero] ^ history) | 1 << _ORDERS
                for_one = varied[zero + 1] | (first[zero + 1] ^ history) | 1 << _ORDERS
                hit = counts[zero] > 0 and (for_one & -for_one >= for_zero & -for_zero) == bit
            hits[i] |= hit << place
            pair = zero + bit
            if counts[pair] == 0:
                first[pair] = history
            varied[pair] |= first[pair] ^ history
            counts[pair] += 1
            history = (history * 2 + bit) & 0xFFFF


@Kernel
def _lz78y(
    values: Bytes, slots: Table, counts: Table, best: NDArray[np.int64], path: NDArray[np.int64]
) -> tuple[int, int]:
    """Contexts are nodes of a trie that reads backwards; `best` is 0 until one is admitted."""
    nodes = correct = streak = longest = 0
    room = _LZ78Y_CONTEXTS
    for i in range(_ORDERS, len(values)):
        node = depth = 0
        while depth < _ORDERS:
            key = (node << 8) + values[i - 1 - depth] + 1
            slot = (key * _SPREAD >> 14) & (_SLOTS - 1)
            while slots[slot, 0] != key and slots[slot, 0] != 0:
                slot = (slot + 1) & (_SLOTS - 1)
            if slots[slot, 0] == 0:
                if room == 0:
                    break
                nodes += 1
                slots[slot, 0] = key
                slots[slot, 1] = nodes
            node = slots[slot, 1]
            path[depth] = node
            depth += 1
        value, most, guess = values[i], 0, -1
        for j in range(depth - 1, -1, -1):
            node = path[j]
            if best[node] == 0:
                if room == 0:
                    continue
                room -= 1
            elif best[node] >> 8 > most:
                most, guess = best[node] >> 8, best[node] & 255
            counts[value, node] += 1
            standing = (counts[value, node] << 8) + value
            if standing > best[node]:
                best[node] = standing
        correct += guess == value
        streak = streak + 1 if guess == value else 0
        longest = streak if streak > longest else longest
    return correct, longest
