"""From where every rank is to who is at fault. Pure."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from raysplit.errors import name_ranks
from raysplit.health.status import RankStatus

_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating point exception": "SIGFPE",
    "Illegal instruction": "SIGILL",
}
_DOING = {
    "code": "running",
    "collective": "in a collective",
    "data": "waiting for Ray Data",
    "left": "gone from the watchdog",
    "absent": "never seen",
    "silent": "silent",
    "dead": "dead",
}
_EVERY_RANK = "Every rank must take the same steps and call the same collectives."
_SLOW = "If the work is only slow, raise timeout_s, call beat() in it, or put it under the watchdog's slow()."


@dataclass(frozen=True)
class Verdict:
    culprits: list[int]
    finding: str  # follows the first culprit's name, or stands alone if there is none
    cause: str

    @property
    def headline(self) -> str:
        if not self.culprits:
            return self.finding
        first, *rest = self.culprits
        return f"rank {first} {self.finding}" + (f", like {name_ranks(rest)}" if rest else "")


def judge(ranks: Sequence[RankStatus], free_cpus: float | None = None) -> Verdict:
    def doing(*kinds: str) -> list[int]:
        return [each.rank for each in ranks if each.doing in kinds]

    if dead := doing("dead"):
        return _death(dead, ranks[dead[0]].stack)
    if silent := doing("silent"):
        cause = "Its process or its node is gone, or native code holds the GIL. Read that rank's log."
        return Verdict(silent, "died or froze: its heartbeat stopped", cause)
    if absent := doing("absent"):
        return Verdict(absent, "never arrived", "It is stuck, or it returned, before it entered the watchdog.")
    present = [each for each in ranks if each.doing != "left"]
    # A rank that has started fewer collectives is the one that the others wait for, wherever they block.
    fewest = min(each.collectives for each in ranks)
    busy = [each.rank for each in present if each.doing == "code" and each.collectives == fewest]
    waiting = [each for each in present if each.rank not in busy]
    in_loop = any(each.in_loop for each in waiting)
    if waiting and (gone := [each.rank for each in ranks if each.doing == "left" or (in_loop and not each.in_loop)]):
        cause = f"Look for a break, a continue, a return or a shorter loop. {_EVERY_RANK}"
        return Verdict(gone, "left the loop early or skipped a collective", cause)
    if busy and (waiting or len(present) == 1):
        return Verdict(busy, "is stuck in its own code", f"Its line does not return. {_SLOW}")
    if hungry := doing("data"):
        return _hunger(hungry, len(ranks), free_cpus)
    if not busy and any(each.in_zero for each in present) and len({each.stack for each in present}) > 1:
        cause = (
            "ZeRO gathers each module's weights from all ranks as it runs. Make every rank run the same modules in the "
            "same order, whatever its rows hold, or use DDP."
        )
        return Verdict([], "the ranks ran different modules under ZeRO", cause)
    if len(behind := [each.rank for each in present if each.collectives == fewest]) < len(present):
        return Verdict(behind, "skipped a collective", f"The others are in one that it passed by. {_EVERY_RANK}")
    (usual, count), *_ = Counter((each.line, each.step) for each in present).most_common(1)
    if len(present) > count > len(present) / 2:
        odd = [each.rank for each in present if (each.line, each.step) != usual]
        if not busy:
            return Verdict(odd, "skipped a collective", f"It waits in another one than the rest. {_EVERY_RANK}")
    cause = (
        f"No rank waits for another, so look at what they share, such as a disk or a service. {_SLOW}"
        if busy
        else "All are in a collective, so suspect the network or the backend. Run `raysplit doctor`, check "
        "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME, and try NCCL_P2P_DISABLE=1."
    )
    return Verdict([], "the job has stalled, and it is not possible to tell which rank is at fault", cause)


def _death(dead: list[int], last_words: str) -> Verdict:
    for words, name in _SIGNALS.items():
        if f"Fatal Python error: {words}" in last_words:
            cause = "Native code crashed under the top line of that stack. Check that library's version and its input."
            return Verdict(dead, f"died of {name} ({words.lower()})", cause)
    return Verdict(dead, "died", "It left no stack, so it was killed or it exited. Check its node for lack of memory.")


def _hunger(hungry: list[int], world: int, free_cpus: float | None) -> Verdict:
    cause = (
        "The workers hold every CPU, so Ray Data has none to read with. Add CPUs or use fewer workers."
        if free_cpus is not None and free_cpus < 1
        else "The source or a map step is stuck or slow. Read Ray Data's log, or raise the timeout."
    )
    if len(hungry) == world:
        return Verdict([], "all ranks are waiting for Ray Data", cause)
    return Verdict(hungry, "is waiting for Ray Data", cause)


def report(verdict: Verdict, ranks: Sequence[RankStatus], stacks_file: str) -> str:
    lines = [f"raysplit: {verdict.headline}"]
    if verdict.culprits and (first := ranks[verdict.culprits[0]]).doing != "absent":
        stale = " (at its last heartbeat)" if first.doing in ("dead", "silent") else ""
        lines.append(f"  node {first.node}, step {first.step}, phase {first.phase}{stale}")
        lines.append(textwrap.indent(first.stack.rstrip() or "(no stack)", "  "))
    groups: dict[str, list[int]] = {}
    for each in ranks:
        if each.rank not in verdict.culprits[:1]:
            doing = _DOING[each.doing]
            place = f"step {each.step}, {each.phase}, {doing} at {each.line}" if each.line else doing
            groups.setdefault(place, []).append(each.rank)
    lines += [f"  {name_ranks(members)}: {place}" for place, members in groups.items()]
    return "\n".join([*lines, f"  Likely cause: {verdict.cause}", f"  Every thread's stack: {stacks_file}"])
