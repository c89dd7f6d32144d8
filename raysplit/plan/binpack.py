"""Which documents share a pack. Lengths in, indices out."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence

_LOOK_AHEAD = 128  # documents past those that would fill a pack


def assign(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Groups lengths of 1 to `capacity` into packs.

    Each pack starts from the longest document left, takes long ones while there is plenty of room, and is then
    topped up by exact subset sum. Best-fit-decreasing alone leaves 2.5% of a 512-token pack empty on GSM8K.
    """
    left = _ByLength(lengths, capacity)
    packs = []
    while left.present:
        pack: list[int] = []
        room = capacity
        while room and (longest := left.longest(room)):
            if pack and room <= 2 * longest:
                finish = left.exact(room) or left.fullest(room)
                pack += map(left.pop, finish)
                break
            pack.append(left.pop(longest))
            room -= longest
        packs.append(pack)
    return packs


class _ByLength:
    """Documents by length. Sets of lengths are bits of an integer, so a search is a few machine-word loops."""

    def __init__(self, lengths: Sequence[int], capacity: int) -> None:
        self.capacity = capacity
        self.waiting: dict[int, list[int]] = {}
        for index in range(len(lengths) - 1, -1, -1):
            self.waiting.setdefault(lengths[index], []).append(index)
        self.present = sum(1 << length for length in self.waiting)
        self.mirrored = sum(1 << (capacity - length) for length in self.waiting)

    def pop(self, length: int) -> int:
        indices = self.waiting[length]
        if len(indices) == 1:
            self.present ^= 1 << length
            self.mirrored ^= 1 << (self.capacity - length)
        return indices.pop()

    def longest(self, room: int) -> int:
        return max(0, (self.present & ((2 << room) - 1)).bit_length() - 1)

    def exact(self, room: int) -> list[int]:
        """One or two lengths that fill `room`. The most even pair wins, which saves short ones for tight spots."""
        if self.present >> room & 1:
            return [room]
        pairs = self.present & (self.mirrored >> (self.capacity - room)) & ((2 << room // 2) - 1)
        if room % 2 == 0 and len(self.waiting.get(room // 2, ())) == 1:
            pairs &= ~(1 << room // 2)
        shorter = pairs.bit_length() - 1
        return [room - shorter, shorter] if pairs else []

    def fullest(self, room: int) -> list[int]:
        """The lengths whose sum comes nearest to `room`, long ones first."""
        mask = (2 << room) - 1
        left = self.present & mask
        sums = 1
        trail = []
        while left and not sums >> room:
            length = left.bit_length() - 1
            left ^= 1 << length
            for _ in range(min(len(self.waiting[length]), room // length)):
                trail.append((length, sums))
                sums |= (sums << length) & mask
        total = sums.bit_length() - 1
        chosen = []
        for length, before in reversed(trail):
            if not before >> total & 1:
                chosen.append(length)
                total -= length
        return chosen


def assign_in_order(lengths: list[int], capacity: int, passes: Sequence[tuple[int, int]] = ()) -> list[list[int]]:
    """Each pack starts from the first document left, and is filled from as few of the next as will do.

    So a pack is a sample of its neighbourhood, where `assign` would leave the short documents to packs of their own.

    `passes` gives each document's source, and its pass over that source. No document then gets an earlier pack than
    one of an earlier pass over the same source.
    """
    groups = []
    waiting = deque(range(len(lengths)))
    unplaced = _UnplacedPasses(passes) if passes else None
    while waiting:
        first = unplaced.count_to_take(waiting, lengths, capacity) if unplaced else 1
        group = [waiting.popleft() for _ in range(first)]
        room = capacity - sum(lengths[index] for index in group)
        if unplaced:
            unplaced.remove(group)
        rest = _fullest_of_the_next(waiting, lengths, room, unplaced)
        if unplaced:
            unplaced.remove(rest)
        groups.append(group + rest)
    return groups


class _UnplacedPasses:
    """Counts the documents of each pass over each source that have no pack yet."""

    def __init__(self, passes: Sequence[tuple[int, int]]) -> None:
        self._passes = passes
        self._counts: dict[int, Counter[int]] = {}
        for source, number in sorted(passes):
            self._counts.setdefault(source, Counter())[number] += 1

    def is_due(self, index: int) -> bool:
        """Whether every earlier pass over this document's source has been placed."""
        source, number = self._passes[index]
        return number == next(iter(self._counts[source]))

    def remove(self, indices: Iterable[int]) -> None:
        for source, number in map(self._passes.__getitem__, indices):
            self._counts[source][number] -= 1
            if not self._counts[source][number]:
                del self._counts[source][number]

    def count_to_take(self, waiting: Iterable[int], lengths: list[int], capacity: int) -> int:
        """Returns how many of the next documents start the pack: one, or all that fit up to the last that is not due.

        Such a document could not be chosen to top the pack up, so its source would fall behind its share.
        """
        count = 1
        for taken, index in enumerate(waiting, 1):
            capacity -= lengths[index]
            if capacity < 0:
                break
            if not self.is_due(index):
                count = taken
        return count


def _fullest_of_the_next(
    waiting: deque[int], lengths: list[int], room: int, unplaced: _UnplacedPasses | None
) -> list[int]:
    """Takes out of `waiting` those of its first documents whose sum comes nearest to `room`."""
    tried: list[int] = []
    sums, mask, total, spare = [1], (2 << room) - 1, 0, _LOOK_AHEAD  # bit n of a sum: some of `tried` make n
    while waiting and spare and not sums[-1] >> room:
        tried.append(index := waiting.popleft())
        is_due = unplaced is None or unplaced.is_due(index)
        sums.append((sums[-1] | sums[-1] << lengths[index]) & mask if is_due else sums[-1])
        total += lengths[index]
        spare -= total > room
    chosen = []
    left = sums[-1].bit_length() - 1
    for index, before in zip(reversed(tried), reversed(sums[:-1]), strict=True):
        if before >> left & 1:
            waiting.appendleft(index)
        else:
            chosen.append(index)
            left -= lengths[index]
    return chosen
