"""The watchdog, the preflight check and logging, on three real processes for each case."""

import re
from pathlib import Path

import pytest

from tests.helpers import faults
from tests.helpers.processes import launch

pytestmark = pytest.mark.cluster

STALLS = {
    "stuck": ((faults.loop, faults.sleep_for_ever, [1]), "rank 1 is stuck in its own code"),
    "rank 0 stuck": ((faults.loop, faults.sleep_for_ever, [0]), "rank 0 is stuck in its own code"),
    "Ray out of reach": ((faults.loop, faults.sleep_with_ray_out_of_reach, [1]), "rank 1 is stuck in its own code"),
    "frozen": ((faults.loop, faults.hold_the_gil, [2]), "rank 2 died or froze"),
    "left": ((faults.loop, faults.leave, [2]), "rank 2 left the loop early"),
    "skipped": ((faults.loop, faults.skip, [1]), "rank 1 left the loop early or skipped a collective"),
    "skipped and ended": ((faults.loop, faults.skip, [1], False), "rank 1 left the loop early or skipped a collective"),
    "killed": ((faults.loop, faults.die, [2]), "rank 2 died"),
    "rank 0 killed": ((faults.loop, faults.die, [0]), "rank 0 died"),
    "all stuck": ((faults.loop, faults.sleep_for_ever, [0, 1, 2]), "the job has stalled, and it is not possible"),
    "first barrier": ((faults.first_barrier,), "rank 2 is stuck in its own code"),
    "modules": ((faults.different_modules,), "the ranks ran different modules under ZeRO"),
    "device": ((faults.waits_for_the_device,), "the job has stalled(?s:.*)suspect the network or the backend"),
    "no data": ((faults.source_runs_dry,), "all ranks are waiting for Ray Data"),
}
SLOW_LOOPS, SLOW_TRAINERS = ("start", "slow", "last to leave", "beats"), ("compile", "evaluation", "metrics", "save")
LATE = {
    "the preflight check": faults.late_for_the_preflight,
    "opening a stream": faults.late_for_a_stream,
    "the watchdog": faults.late_for_the_watchdog,
}


@pytest.fixture(scope="module")
def ended(models, tmp_path_factory, request):
    """The jobs mostly sleep, so those of all selected tests run at the same time."""
    jobs = {name: job for name, (job, _) in STALLS.items()}
    jobs |= {where: (faults.slow_loop, where) for where in SLOW_LOOPS}
    jobs |= {where: (faults.slow_trainer, models, where) for where in SLOW_TRAINERS}
    jobs |= {"segfault": (faults.segfault_in_evaluation, models), "settings": (faults.other_settings, models)}
    jobs |= {place: (job,) for place, job in LATE.items()} | {"brief": (faults.group_found_after_rank_0_ended,)}
    jobs |= {"download": (faults.slow_download,), "tidy": (faults.leaves_nothing,), "logs": (faults.logs,)}
    selected = {item.callspec.params["case"] for item in request.session.items if item.path == request.path}
    return launch({name: jobs[name] for name in jobs if name in selected}, tmp_path_factory.mktemp("health"))


def the_report(job):
    reports = re.findall(r"^raysplit: .*?Every thread's stack: [^\n]*", "\n".join(job.logs), re.MULTILINE | re.DOTALL)
    assert len(reports) == 1 == sum(len(re.findall("^raysplit: ", log, re.MULTILINE)) for log in job.logs), job.logs
    return reports[0]


def seconds_to_end(job):
    return job.at - min(map(float, re.findall(r"fault at ([\d.]+)", "".join(job.logs))))


@pytest.mark.parametrize("case", STALLS)
def test_one_report_names_the_culprit_and_the_job_fails_in_time(ended, case):
    assert re.match(f"raysplit: {STALLS[case][1]}", the_report(ended[case])), the_report(ended[case])
    assert None not in ended[case].codes and sum(map(bool, ended[case].codes)) >= 2
    assert seconds_to_end(ended[case]) < 45


@pytest.mark.parametrize("case", ["stuck"])
def test_the_report_has_the_place_the_stack_the_waiting_ranks_and_a_file_of_all_stacks(ended, case):
    report = the_report(ended[case])
    assert re.search(r"node \S+, step 3, phase training", report)
    assert "in sleep_for_ever\n      time.sleep(1000)" in report
    assert re.search(r"ranks 0, 2: step 3, training, in a collective at \S+faults.py:\d+ in loop", report)
    stacks = Path(re.search(r"Every thread's stack: (.*) on ", report)[1]).read_text()
    assert stacks.count("Thread MainThread") == stacks.count("Thread raysplit-watchdog") == 3


@pytest.mark.parametrize("case", ["segfault"])
def test_a_segmentation_fault_in_evaluation_gives_the_rank_the_signal_and_the_stack(ended, case):
    report = the_report(ended[case])
    assert report.startswith("raysplit: rank 1 died of SIGSEGV")
    assert "in segfault\n" in report and "in prediction_step" in report and "phase evaluating" in report
    assert all(ended[case].codes) and seconds_to_end(ended[case]) < 30  # the timeout is 600 s


@pytest.mark.parametrize("case", [*SLOW_LOOPS, *SLOW_TRAINERS, "download", "tidy"])
def test_slow_work_raises_no_alarm_and_nothing_is_left_behind(ended, case):
    assert ended[case].codes == [0, 0, 0], ended[case].logs


@pytest.mark.parametrize("case", ["settings"])
def test_settings_that_differ_give_one_table_on_every_rank(ended, case):
    for log in ended[case].logs:
        assert re.search(r"preflight check failed:\n +gradient_accumulation_steps\n  ranks 0-1 +1\n  rank 2 +2\n", log)


@pytest.mark.parametrize("case", ["the preflight check", "opening a stream"])
def test_a_rank_that_never_arrives_is_named(ended, case):
    for log in ended[case].logs[::2]:
        assert f"Waited {faults.TIMEOUT_S} s at {case} for rank 1, which never came" in log, log


@pytest.mark.parametrize("case", LATE)
def test_a_rank_that_comes_after_rank_0_has_ended_says_so(ended, case):
    assert f"RaysplitError: At {case}, rank 1 found that rank 0 had ended" in ended[case].logs[1], ended[case]
    assert ended[case].codes[1] == 1


@pytest.mark.parametrize("case", ["brief"])
def test_a_watchdog_that_finds_the_group_only_after_rank_0_has_finished_ends_quietly(ended, case):
    assert ended[case].codes == [0, 0, 0] and "Traceback" not in ended[case].logs[1], ended[case]


@pytest.mark.parametrize("case", ["logs"])
def test_the_filter_is_right_though_set_up_before_the_process_group(ended, case):
    said = [[line for line in log.splitlines() if "said" in line] for log in ended[case].logs]
    assert said == [["said once", "[rank 0] 100% said by all"], *([f"[rank {n}] 100% said by all"] for n in (1, 2))]
