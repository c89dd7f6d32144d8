"""Where one rank is, as its watchdog's thread sees it."""

import re
import socket
import sys
import sysconfig
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch.distributed as dist

from raysplit.health.pulse import Pulse

Doing = Literal["code", "collective", "data", "left", "absent", "silent", "dead"]

_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib")), str(Path(__file__).parents[1]))
_DEEPEST = 12
# A collective on a GPU returns at once. The rank waits later, on the first line that needs a value from the device.
_READS_THE_DEVICE = re.compile(r"\.(item|tolist|cpu|numpy|synchronize)\(\)|torch\.is(nan|inf)\(|_synchronize\(")


@dataclass
class RankStatus:
    rank: int
    doing: Doing = "absent"
    node: str = "unknown"
    step: int = 0
    phase: str = "starting"
    idle_s: float = 0.0
    allowed_s: float = 0.0
    in_loop: bool = False
    raised: bool = False  # it left with an error of its own
    collectives: int = 0  # started on the default group
    in_zero: bool = False  # inside DeepSpeed's gathering of weights or reducing of gradients
    line: str = ""  # the innermost of the user's own lines
    stack: str = ""
    threads: str = ""


def look(pulse: Pulse, rank: int, thread: int, allowed_s: float, closely: bool) -> RankStatus:
    """Stacks are read only `closely`, so that a healthy job pays nothing for them."""
    status = RankStatus(
        rank,
        "code",
        socket.gethostname(),
        pulse.step,
        pulse.phase,
        time.monotonic() - pulse.last,
        allowed_s,
        in_loop=pulse.loops > 0,
        collectives=dist.group.WORLD._get_sequence_number_for_group() if dist.is_initialized() else 0,
    )
    if not closely:
        return status
    stacks = {ident: traceback.extract_stack(frame) for ident, frame in sys._current_frames().items()}
    own = list(stacks.get(thread, []))
    while _within(own[-1:], "raysplit/health/watchdog.py", "raysplit/health/status.py", "/contextlib.py"):
        own.pop()  # a rank that is leaving looks at itself
    helper = list(stacks.get(pulse.helper or 0, []))
    zeros = [frame for frame in own if _within([frame], "deepspeed/runtime/zero/")]
    status.in_zero = bool(zeros)
    if _within(helper, "raysplit/stream/source/reader.py") or _within(own, "ray/data/"):
        status.doing = "data"
    elif helper:
        own = helper
    elif (
        pulse.meeting
        or _within(own[-1:], "torch/distributed/", "deepspeed/comm/")
        or any(".wait" in (frame.line or "") for frame in zeros[-1:])
        or any(_READS_THE_DEVICE.search(frame.line or "") for frame in own[-1:])
        or _within(own, "ray/train/collective/", "train_fn_utils")
    ):
        status.doing = "collective"
    users = [index for index, frame in enumerate(own) if not frame.filename.startswith((*_LIBRARIES, "<"))]
    if own:
        frame = own[users[-1] if users else -1]
        status.line = f"{frame.filename}:{frame.lineno} in {frame.name}"
    shown = own[users[0] if users else 0 :]
    status.stack = "".join(traceback.format_list(shown[:-_DEEPEST][:_DEEPEST] + shown[-_DEEPEST:]))
    names = {each.ident: each.name for each in threading.enumerate()}
    status.threads = "\n".join(f"Thread {names.get(i, i)}:\n{''.join(stack.format())}" for i, stack in stacks.items())
    return status


def _within(frames: list[traceback.FrameSummary], *parts: str) -> bool:
    return any(part in frame.filename for frame in frames for part in parts)
