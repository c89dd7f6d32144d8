"""Heartbeats, through the job's key-value store. A collective would block with the job."""

import json
import secrets
import time
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from raysplit.health.rendezvous import watchdog_store
from raysplit.health.status import RankStatus


class HeartbeatStore:
    """With no process group it is a world of one. The store lives in rank 0, and fails when that rank ends."""

    def __init__(self) -> None:
        self.shared = dist.is_initialized()
        self.rank: int = dist.get_rank() if self.shared else 0
        self.world: int = dist.get_world_size() if self.shared else 1
        self._store: Any = watchdog_store() if self.shared else dist.HashStore()
        self.job = self._store.compare_set("job", "", secrets.token_hex(6)).decode()
        self._seen: dict[int, tuple[bytes, float]] = {}
        self._opened = time.monotonic()

    def post(self, status: RankStatus) -> None:
        self._store.set(str(self.rank), json.dumps(vars(status)))

    def refresh(self) -> None:
        ranks = [rank for rank in range(self.world) if rank in self._seen or self._store.check([str(rank)])]
        for rank, text in zip(ranks, self._store.multi_get(list(map(str, ranks))), strict=True):
            if rank not in self._seen or self._seen[rank][0] != text:
                self._seen[rank] = text, time.monotonic()

    def statuses(self, silence_s: float, patience_s: float) -> list[RankStatus]:
        """As of the last `refresh`. A post's age is measured here, because the clocks of nodes differ."""
        now = time.monotonic()
        found = []
        for rank in range(self.world):
            if rank not in self._seen:
                found.append(RankStatus(rank, idle_s=now - self._opened, allowed_s=patience_s))
                continue
            text, since = self._seen[rank]
            each = RankStatus(**json.loads(text))
            silent = now - since > silence_s and each.doing != "left"
            found.append(replace(each, idle_s=each.idle_s + now - since, doing="silent" if silent else each.doing))
        return found

    def claim(self) -> bool:
        """True on the one rank that is to write the report."""
        return self._store.add("claim", 1) == 1

    def publish(self, message: str) -> None:
        self._store.set("verdict", message)

    def verdict(self) -> str | None:
        return self._store.get("verdict").decode() if self._store.check(["verdict"]) else None
