"""A rank's last words. A process that crashes or holds the GIL runs no Python, so `faulthandler` writes them."""

import faulthandler
import fcntl
import subprocess
import sys
import time
from pathlib import Path

# The words go to this rank's log, for a reader on any node, and to a file, for the other ranks on this one.
_RELAY = 'tee -a "$1" | sed "s/^/[rank $2] /" >&2'


class CrashFile:
    """Locked for as long as its rank lives, and removed when the rank leaves in good order."""

    def __init__(self, folder: Path, rank: int) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self._path = folder / f"{rank}.crash"
        unlocked = folder / f"{rank}.new"
        self._lock = unlocked.open("w")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        unlocked.rename(self._path)
        command = ["sh", "-c", _RELAY, "sh", str(self._path), str(rank)]
        self._relay = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        assert self._relay.stdin is not None
        self._pipe = self._relay.stdin
        self._was_enabled = faulthandler.is_enabled()
        faulthandler.enable(self._pipe, all_threads=False)

    def dump_unless_called_again(self, within: float) -> None:
        faulthandler.dump_traceback_later(within, file=self._pipe)

    def close(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        faulthandler.disable()
        if self._was_enabled:
            faulthandler.enable(sys.__stderr__ or 2)
        self._pipe.close()
        try:
            self._relay.wait(1)
        except subprocess.TimeoutExpired:  # a forked child still holds the pipe
            self._relay.kill()
            self._relay.wait()
        self._path.unlink(missing_ok=True)
        self._lock.close()


def dead_ranks(folder: Path) -> list[int]:
    """The ranks on this node that ended without leaving."""
    dead = []
    for path in folder.glob("*.crash"):
        try:
            with path.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if path.exists():
                    dead.append(int(path.stem))
        except OSError:
            continue
    if dead:
        time.sleep(0.1)  # the relay may still be writing
    return sorted(dead)


def last_words(folder: Path, rank: int) -> str:
    path = folder / f"{rank}.crash"
    return path.read_text(errors="replace").split("\nExtension modules:")[0].strip() if path.exists() else ""
