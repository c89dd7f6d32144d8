"""What `raysplit train` shows: a progress bar or plain lines, and a summary."""

import contextlib
import re
import sys
import threading
from dataclasses import astuple, replace
from typing import Any

from tqdm import tqdm

from raysplit.cli import launch, tables
from raysplit.safe_text import printable
from raysplit.stream.stats import Stats

_ESTIMATED = "{l_bar}{bar}| {n_fmt}/~{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"


class ProgressDisplay:
    """The driver's end of the progress actor. Inside `with`, a thread keeps `latest` up to date and draws it."""

    def __init__(self) -> None:
        self.actor = launch.start_progress_actor()
        self.has_terminal = sys.stderr.isatty()
        self.latest: dict[Any, Any] = {}
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._draw, name="raysplit-progress", daemon=True)

    def __enter__(self) -> "ProgressDisplay":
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
            bar = None
            last = False
            latest = self.latest
            while not last:
                last = self._done.wait(0.5)
                before = dict(latest)
                latest.update(ray.get(self.actor.tell.remote({}), timeout=600))
                for line in ray.get(self.actor.take_lines.remote(), timeout=600):
                    bar.write(printable(line)) if bar else tables.say(line)
                if self.has_terminal and "step" in latest and latest != before:
                    if bar is None:
                        bar = stack.enter_context(
                            tqdm(initial=latest["step"], total=latest["steps"], unit="step", smoothing=0)
                        )
                    bar.total = latest["steps"]
                    bar.bar_format = None if latest["known"] else _ESTIMATED
                    bar.set_postfix({name: latest[name] for name in ("loss", "eval_loss") if name in latest}, False)
                    bar.update(latest["step"] - bar.n)


def print_summary(results: dict[str, Any]) -> None:
    """The table and the sentence after it are of this run alone. After a resume, one more line is of the whole."""
    by_rank = [Stats.of_state(each) for each in results["by_rank"]]
    updates = results["updates"]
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
    if total.sources:
        tables.show(
            ["source", "rows", "tokens", "passes begun"],
            [[name, *astuple(each)] for name, each in total.sources.items()],
        )
    first = results["resumed_at"]
    metrics = results["metrics"]
    losses = [entry["loss"] for entry in results["log_history"] if "loss" in entry and entry["step"] > first]
    course = (
        f"went from {losses[0]:.3f} to {losses[-1]:.3f}"
        if len(losses) > 1
        else f"averaged {[metrics['train_loss'], *losses][-1]:.3f}"
    )
    epochs = f"({results['epochs']:.2f} epochs)"
    print(f"The loss {course} in {updates - first} updates{'' if first else ' ' + epochs}.")
    if rewards := [entry["reward"] for entry in results["log_history"] if entry.get("reward") is not None]:
        print(f"The reward went from {rewards[0]:.3f} to {rewards[-1]:.3f}.")
    if first:
        print(
            f"With those before the resume, that makes {metrics['stream/rows']:,} rows in {updates} updates {epochs}."
        )
    for name, value in metrics.items():
        if found := re.fullmatch(r"eval(?:_(.+))?_loss", name):
            print(f"The evaluation loss{f' on {found[1]}' if found[1] else ''} is {value:.3f}.")
    dropped = total.dropped - results["empty_rows"]
    losses_of_data = {
        "rows with empty text were skipped": results["empty_rows"],
        "rows were dropped: too long, without labels, or by dataloader_drop_last": dropped,
        "bad rows were passed over (`raysplit rows` lists them)": total.bad,
        "rows were excluded": total.excluded,
        "tokens were truncated": total.truncated,
        "rows were split over packs": total.split,
    }
    for what, count in losses_of_data.items():
        if count > 0:
            print(f"Of what was read, {count:,} {what}.")
