"""The watchdog: notices a stall or a death, writes one report, and fails the job."""

import contextlib
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from raysplit.cluster import compat
from raysplit.errors import InputError, RaysplitError
from raysplit.health import crash, verdict
from raysplit.health.heartbeats import HeartbeatStore
from raysplit.health.limits import STARTUP_TIMEOUT_S, TIMEOUT_S
from raysplit.health.pulse import Pulse, process_pulse
from raysplit.health.status import RankStatus, look
from raysplit.health.traffic import BytesMoved

_GRACE_S = 10.0  # for the job to end by itself after a report
_active: "Watchdog | None" = None


@contextlib.contextmanager
def watchdog(timeout_s: float = TIMEOUT_S, startup_timeout_s: float = STARTUP_TIMEOUT_S) -> Iterator["Watchdog"]:
    """Ends a stalled job with a report that names the rank and the line. Enter it on every rank.

    raysplit's iterators and trainers feed it. Other code calls `beat()` or `slow()` on the value it gives.
    Inside another watchdog it does nothing, and the outer one's limits hold.

    Args:
        timeout_s: How long the whole job may go without progress, once its first update has ended.
        startup_timeout_s: The same before that, and in slow phases such as saving. There, bytes that are read or
            written count as progress.
    """
    global _active
    if not (timeout_s > 0 and startup_timeout_s > 0):
        raise InputError(f"The watchdog's timeouts must be above 0, not {timeout_s!r} and {startup_timeout_s!r}.")
    if _active is not None:
        yield _active
        return
    _active = dog = Watchdog(timeout_s, startup_timeout_s, process_pulse())
    raised = True
    try:
        yield dog
        raised = False
    except (Exception, KeyboardInterrupt) as error:
        if failure := dog.explain(error):
            raise failure from error
        raise
    finally:
        _active = None
        dog.stop(raised)
    if dog.failure:
        raise dog.failure


class Watchdog:
    def __init__(self, timeout_s: float, startup_timeout_s: float, pulse: Pulse) -> None:
        self._pulse = pulse
        self._bytes = BytesMoved()
        self._timeout_s = timeout_s
        self._startup_s = startup_timeout_s
        self._tick_s = min(1.0, timeout_s / 10, startup_timeout_s / 10)
        self._watched = threading.get_ident()
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._refreshed = 0.0
        self._cut_off_at: float | None = None  # when the store was first found gone
        self.failure: RaysplitError | None = None
        self._pulse.restart()
        self._connect(HeartbeatStore())
        self._thread = threading.Thread(target=self._watch, name="raysplit-watchdog", daemon=True)
        self._thread.start()

    def beat(self, step: int | None = None) -> None:
        """Says that this rank has made progress. While any rank does, the others may wait for it."""
        self._pulse.beat(step)

    def slow(self, phase: str = "slow work") -> AbstractContextManager[None]:
        """Allows the work inside `startup_timeout_s`, and the other ranks to wait for it."""
        return self._pulse.during(phase, patient=True)

    def _connect(self, heartbeats: HeartbeatStore) -> None:
        self._heartbeats = heartbeats
        self._folder = Path(tempfile.gettempdir()) / f"raysplit-{self._heartbeats.job}"
        self._crash_file = crash.CrashFile(self._folder, self._heartbeats.rank)
        self._heartbeats.post(self._look())

    def _disconnect(self) -> None:
        self._crash_file.close()
        with contextlib.suppress(OSError):  # the last rank on the node removes it, unless it holds a report's stacks
            self._folder.rmdir()

    def _look(self, closely: bool = False) -> RankStatus:
        if (self._pulse.patient or not self._pulse.started) and self._bytes.grew():
            self._pulse.note_progress()
        allowed = self._timeout_s if self._pulse.started else self._startup_s
        allowed = max(allowed, self._startup_s) if self._pulse.patient or self._pulse.first_update else allowed
        closely = closely or time.monotonic() - self._pulse.last > min(self._timeout_s, self._startup_s) / 4
        return look(self._pulse, self._heartbeats.rank, self._watched, allowed, closely)

    def _watch(self) -> None:
        while not self.failure:
            self._pulse.news.wait(self._tick_s)
            self._pulse.news.clear()
            with self._lock:
                if self._stopping.is_set():
                    return
                if not self._heartbeats.shared and dist.is_initialized():
                    with contextlib.suppress(RaysplitError):  # rank 0 may have finished already
                        heartbeats = HeartbeatStore()
                        self._disconnect()
                        self._connect(heartbeats)
                self._crash_file.dump_unless_called_again(self._timeout_s)
                self._check()
        if not self.failure or self._stopping.is_set():
            return
        with contextlib.suppress(Exception):  # if Ray's internals have moved, the process must still end
            if compat.in_train_worker():
                compat.fail_train_worker(self.failure)
            elif self._watched == threading.main_thread().ident:
                signal.pthread_kill(self._watched, signal.SIGINT)
        if not self._stopping.wait(_GRACE_S):
            os._exit(1)  # nothing else ends a thread that is blocked in native code

    def _check(self, after_error: bool = False) -> None:
        if self.failure:
            return
        dead = crash.dead_ranks(self._folder)
        mine = self._look(closely=after_error or bool(dead))
        connected = True
        try:
            self._heartbeats.post(mine)
            if message := self._heartbeats.verdict():
                self.failure = RaysplitError(message)
                return
            # Only a rank that is itself waiting reads the others' posts, so a healthy job hardly loads the store.
            due = mine.idle_s > mine.allowed_s / 2 and time.monotonic() - self._refreshed > self._timeout_s / 10
            if not (due or dead or after_error):
                return
            self._heartbeats.refresh()
            self._refreshed = time.monotonic()
        except RuntimeError:
            connected = False
        ranks = self._heartbeats.statuses(self._timeout_s / 2, self._startup_s)
        if not connected:
            self._cut_off_at = self._cut_off_at or time.monotonic()
            is_news = time.monotonic() - self._cut_off_at < self._timeout_s / 2
            if not dead and (is_news or mine.idle_s < mine.allowed_s):
                return  # rank 0 may simply have finished first
            dead = dead or [0]
            ranks = [replace(each, doing="code", line="") for each in ranks]
        ranks[mine.rank] = mine
        for rank in dead:
            ranks[rank].doing = "dead"
        left = [each for each in ranks if each.doing == "left" and not each.raised]
        if deserted := after_error and any(each.collectives < mine.collectives for each in left):
            mine.doing = "collective"
        if dead or deserted or all(map(self._is_overdue, ranks)):
            self._conclude(ranks, connected)

    def _is_overdue(self, rank: RankStatus) -> bool:
        """One that has left still counts for a while, since the others may have been waiting for its slow work."""
        return rank.idle_s > (min(rank.allowed_s, self._timeout_s) if rank.doing == "left" else rank.allowed_s)

    def _conclude(self, ranks: list[RankStatus], connected: bool) -> None:
        for each in ranks:
            if each.doing in ("dead", "silent"):
                each.stack = each.threads = crash.last_words(self._folder, each.rank)
        found = verdict.judge(ranks, _free_cpus() if any(each.doing == "data" for each in ranks) else None)
        path = self._folder / "stacks.txt"
        text = verdict.report(found, ranks, f"{path} on {ranks[self._heartbeats.rank].node}")
        # Every rank raises this, so it must not begin as the one report does.
        message = f"The watchdog ended the job: {text.removeprefix('raysplit: ')}"
        if not connected:
            self.failure = RaysplitError(message)
        if self._heartbeats.claim() if connected else self._heartbeats.rank == 1:
            path.write_text("\n".join(f"===== rank {each.rank} on {each.node} =====\n{each.threads}" for each in ranks))
            # Not through logging, whose lock the stuck thread may hold.
            os.write(2, f"\n{text}\n".encode(errors="replace"))
            self.failure = RaysplitError(message)
            with contextlib.suppress(RuntimeError):
                self._heartbeats.publish(message)

    def explain(self, error: BaseException) -> RaysplitError | None:
        """gloo raises on the ranks that outlive another. The report says more than its error does."""
        with self._lock:
            if isinstance(error, RuntimeError) and self._heartbeats.world > 1:
                for _ in range(20):
                    time.sleep(0.05)  # a process closes its sockets before its lock
                    self._check(after_error=True)
                    if self.failure or not crash.dead_ranks(self._folder):
                        break
            self._stopping.set()
        return self.failure

    def stop(self, raised: bool) -> None:
        self._stopping.set()
        self._pulse.news.set()
        self._thread.join()
        with contextlib.suppress(RuntimeError):
            self._heartbeats.post(replace(self._look(closely=True), doing="left", raised=raised))
        if self.failure and self._heartbeats.rank == 0 and self._heartbeats.world > 1:
            time.sleep(2 * self._tick_s)  # the others must read the verdict before the store ends with this process
        self._disconnect()


def _free_cpus() -> float | None:
    ray = sys.modules.get("ray")
    return ray.available_resources().get("CPU", 0) if ray and ray.is_initialized() else None
