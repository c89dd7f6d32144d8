"""A plan as text and as a picture."""

from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from raysplit.cli import tables
from raysplit.record.notes import about_a_row
from raysplit.safe_text import escaped

_OF_GENERATIONS = ("prompts", "prompts_per_generation", "generations")


def show_rows(rows: list[dict[str, Any]]) -> None:
    console = Console(soft_wrap=True)
    for row in rows:
        console.print(Text(f"\n{escaped(row['place'])}: {row['tokens']:,} tokens, with loss on those in [[ ]]", "bold"))
        spans = [(escaped(span["text"]), span["loss"]) for span in row["spans"]]
        parts: list[Any] = [(f"[[{text}]]", "green") if loss else text for text, loss in spans]
        if "cut_tokens" in row:
            mark = f"<<cut here: {row['cut_tokens']:,} tokens are not trained>>", "red"
            parts.insert(0 if row["cut_at"] == "start" else len(parts), mark)
        console.print(Text.assemble(*parts))


def bad_row(found: dict[str, Any]) -> str:
    return about_a_row(found["place"], found["reason"])


def show(report: dict[str, Any]) -> None:
    show_rows(report["shown"])
    for each in report["bad_rows"]:
        tables.say(bad_row(each))
    lengths = report["lengths"]
    sizes = report["deepspeed"]
    alone = report["per_worker"]
    limit = f"rows over {report['max_length']:,} tokens" if report["max_length"] else "rows over max_length"
    product = (
        sizes["train_micro_batch_size_per_gpu"],
        sizes["gradient_accumulation_steps"],
        report["data_parallel_size"],
    )
    rows: list[Any] = [
        ["rows", report["rows"]],
        ["tokens", report["tokens"]],
        ["tokens with loss", report["loss_tokens"]],
        ["length: min, median, p90, p99, max", ", ".join(map(str, lengths.values()))],
        ["rows skipped for empty text", report["empty_rows"]],
        ["bad rows", len(report["bad_rows"])],
        ["rows excluded", report["excluded_rows"]],
        ["rows dropped", report["dropped_rows"]],
        [limit, report["rows_over_max_length"]],
        ["rows with no loss, or too long", report["no_loss_rows"] + report["too_long_rows"]],
        *[["pairs whose sides are equal", report["equal_pairs"]]] * bool(report["equal_pairs"]),
        ["rows split", report["split_rows"]],
        ["tokens truncated", report["truncated_tokens"]],
        [f"pack fill ({report['packing'] or 'no packing'})", tables.percent(report["fill"])],
        *([f"{name.replace('_', ' ')}", report[name]] for name in _OF_GENERATIONS if name in report),
        ["steps an epoch, on every rank", report["steps"]],
        ["updates an epoch", report["updates"]],
        ["updates in all", report["total_updates"]],
        ["global batch", report["global_batch"]],
        ["batch x accumulation x data-parallel size", "{} x {} x {}".format(*product)],
        ["DeepSpeed's train_batch_size", sizes["train_batch_size"]],
    ]
    rows += [[f"rows to evaluate on ({name})", count] for name, count in report["eval_rows"].items()]
    tables.show([f"With raysplit on {report['workers']} workers", ""], rows)
    if report["folded"]:
        tables.say("The model is folded if it passes the probe. Prefixes that rows share then save more than is shown.")
    else:
        tables.say(f"The model is not folded: {report['why_not_folded']}.")
    if left_out := report["left_out"]:
        rows = [
            [escaped(key), each["rows"], "yes" if each["prose"] else "no", each["place"]]
            for key, each in left_out.items()
        ]
        tables.show(["not in the tokens", "rows", "prose", "first at"], rows)
    if report["sources"]:
        rows = [
            [
                name,
                each["rows"],
                each["tokens"],
                tables.percent(each["share"]),
                f"{each['passes']:.2f}",
                f"{each['total_passes']:.2f}",
            ]
            for name, each in report["sources"].items()
        ]
        tables.show(["source", "rows", "tokens", "share", "passes an epoch", "in all"], rows)
    if "generations" in report:  # steps are as long as their completions
        return
    rows = [
        [name + " (this run)" * (name == _in_use(report)), tables.percent(share)]
        for name, share in report["useful_share"].items()
    ]
    tables.show(["train_sampling_strategy", "useful share of the steps"], rows)
    rows = [
        ["steps an epoch, by rank", f"{min(alone['steps']):,} to {max(alone['steps']):,}"],
        ["drift, in steps", alone["drift"]],
        ["tokens lost by stopping at the shortest", f"{alone['lost_tokens']:,} ({alone['lost_share']:.1%})"],
        ["rows dropped by Ray's equal split", alone["rows_dropped_by_equal_split"]],
    ]
    tables.show(["If each worker packed its own rows", ""], rows)


def _in_use(report: dict[str, Any]) -> str:
    """An update's packs are dealt by their cost whatever the setting."""
    usual = "batch_rebalance" if report["packing"] else "unbalanced"
    return report["strategy"] if report["strategy"] in report["useful_share"] else usual


def plot(report: dict[str, Any], lengths: np.ndarray, path: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(14, 4), layout="constrained")
    left, right, last = figure.subplots(1, 3)
    names = list(report["useful_share"])
    useful = 100 * np.array(list(report["useful_share"].values()))
    last.bar_label(
        last.bar(names, useful, color=tables.BLUE, label="useful"), fmt="%.0f%%", label_type="center", color="white"
    )
    last.bar(names, 100 - useful, bottom=useful, color=tables.ORANGE, label="padding and waiting")
    last.set(title="Where the steps' time goes", ylabel="%", ylim=(0, 125), yticks=range(0, 101, 25))
    last.legend(loc="upper center", ncols=2)
    left.hist(lengths, bins=min(60, len(np.unique(lengths))), color=tables.BLUE)
    left.set(title=f"Lengths of {report['rows']:,} rows", xlabel="tokens", ylabel="rows")
    if report["max_length"] and report["max_length"] < 4 * lengths.max():
        label = f"max_length {report['max_length']:,} ({report['rows_over_max_length']:,} rows over)"
        left.axvline(report["max_length"], color="black", linestyle="--", label=label)
        left.legend(loc="upper right", framealpha=1)
    ranks = np.arange(report["workers"])
    alone = report["per_worker"]["steps"]
    for shift, steps, colour, label in (
        (-0.2, alone, tables.ORANGE, "each worker packs its own"),
        (0.2, [report["steps"]] * len(ranks), tables.BLUE, "raysplit"),
    ):
        bars = right.bar(ranks + shift, steps, 0.4, color=colour, label=label)
        if len(ranks) <= 4:
            right.bar_label(bars, fontsize=9)
    right.set(title="Steps an epoch", xlabel="rank", ylabel="steps", ylim=(0, 1.25 * max(*alone, report["steps"])))
    right.legend(loc="upper center", ncols=2)
    for axis in (right.xaxis, right.yaxis, left.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    tables.save_figure(figure, path)
