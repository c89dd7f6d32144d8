"""Which documents share a pack. Lengths in, indices out."""

from collections import deque
from collections.abc import Sequence

_LOOK_AHEAD = 128  # documents past those that would fill a pack


def assign(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Groups lengths of 1 to `capacity` into packs.

    Each pack starts from the longest document left, takes long ones while there is plenty of room, and is then
    topped up by exact subset sum. Best-fit-decreasing alone leaves 2.5% of a 512-token pack empty on GSM8K.
    """
    shelf = _Shelf(lengths, capacity)
    packs = []
    while shelf.present:
        pack: list[int] = []
        room = capacity
        while room and (longest := shelf.longest(room)):
            if pack and room <= 2 * longest:
                finish = shelf.exact(room) or shelf.fullest(room)
                pack += map(shelf.pop, finish)
                break
            pack.append(shelf.pop(longest))
            room -= longest
        packs.append(pack)
    return packs


class _Shelf:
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
        left, sums, trail = self.present & mask, 1, []
        while left and not sums >> room:
            length = left.bit_length() - 1
            left ^= 1 << length
            for _ in range(min(len(self.waiting[length]), room // length)):
                trail.append((length, sums))
                sums |= (sums << length) & mask
        total, chosen = sums.bit_length() - 1, []
        for length, before in reversed(trail):
            if not before >> total & 1:
                chosen.append(length)
                total -= length
        return chosen


def assign_in_order(lengths: list[int], capacity: int) -> list[list[int]]:
    """Each pack starts from the first document left, and is filled from as few of the next as will do.

    So a pack is a sample of its neighbourhood, where `assign` would leave the short documents to packs of their own.
    """
    groups, waiting = [], deque(range(len(lengths)))
    while waiting:
        group, room = [waiting[0]], capacity - lengths[waiting.popleft()]
        tried: list[int] = []
        sums, mask, total, spare = [1], (2 << room) - 1, 0, _LOOK_AHEAD  # bit n of a sum: some of `tried` make n
        while waiting and spare and not sums[-1] >> room:
            tried.append(waiting.popleft())
            sums.append((sums[-1] | sums[-1] << lengths[tried[-1]]) & mask)
            total += lengths[tried[-1]]
            spare -= total > room
        left = sums[-1].bit_length() - 1
        for index, before in zip(reversed(tried), reversed(sums[:-1]), strict=True):
            if before >> left & 1:
                waiting.appendleft(index)
            else:
                group.append(index)
                left -= lengths[index]
        groups.append(group)
    return groups
