"""What `raysplit train` shows: one progress bar, and a summary."""

import contextlib
import threading
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from raysplit.cli import launch, tables
from raysplit.core.stats import Stats


class Progress:
    """The driver's end of the progress actor. Inside `with`, a thread keeps `latest` up to date and draws it."""

    def __init__(self) -> None:
        self.actor = launch.start_progress_actor()
        self.latest: dict[Any, Any] = {}
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._draw, name="raysplit-progress", daemon=True)

    def __enter__(self) -> "Progress":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join(30)

    def ask_to_stop(self) -> bool:
        """False if training has not begun, so that there is nothing to save."""
        self.actor.tell.remote({"stop": True})
        return "step" in self.latest

    def _draw(self) -> None:
        import ray

        with contextlib.ExitStack() as stack:
            bar, last, latest = None, False, self.latest
            while not last:
                last = self._done.wait(0.5)
                before = dict(latest)
                latest.update(ray.get(self.actor.tell.remote({}), timeout=600))
                if "step" in latest and latest != before:
                    if bar is None:
                        bar = stack.enter_context(
                            tqdm(initial=latest["step"], total=latest["steps"], unit="step", smoothing=0)
                        )
                    bar.total = latest["steps"]
                    bar.set_postfix({name: latest[name] for name in ("loss", "eval_loss") if name in latest}, False)
                    bar.update(latest["step"] - bar.n)


def print_summary(by_rank: list[Stats], history: list[dict[str, Any]], empty: int, epoch: float) -> None:
    if not by_rank:
        print("The checkpoint was at the end of its run, so there was nothing left to train.")
        return
    total = replace(Stats.total(by_rank), steps=by_rank[0].steps)
    tables.show(
        ["rank", "steps", "rows", "tokens", "fill"],
        [
            [name, each.steps, each.rows, each.tokens, tables.percent(each.fill)]
            for name, each in [*enumerate(by_rank), ("all", total)]
        ],
    )
    losses = [entry["loss"] for entry in history if "loss" in entry]
    course = f"went from {losses[0]:.3f} to {losses[-1]:.3f}" if len(losses) > 1 else None
    mean = next(entry["train_loss"] for entry in reversed(history) if "train_loss" in entry)
    print(f"The loss {course or f'averaged {mean:.3f}'} in {history[-1]['step']} updates ({epoch:.2f} epochs).")
    if evaluated := [entry["eval_loss"] for entry in history if "eval_loss" in entry]:
        print(f"The evaluation loss is {evaluated[-1]:.3f}.")
    losses_of_data = {
        "rows with empty text were skipped": empty,
        "rows were dropped for having no labels, or by dataloader_drop_last": total.dropped - empty,
        "tokens were truncated": total.truncated,
        "rows were split over packs": total.split,
    }
    for what, count in losses_of_data.items():
        if count > 0:
            print(f"Of what was read, {count:,} {what}.")
