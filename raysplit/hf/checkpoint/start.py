"""One start of a run: it gets its number, makes room in `output_dir`, and compares its settings with the run's."""

import contextlib
import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from raysplit.cluster import compat, storage
from raysplit.cluster import manifest as manifests
from raysplit.cluster.manifest import Manifest
from raysplit.errors import InputError
from raysplit.health.logs import logger
from raysplit.hf.checkpoint import folders, identity, rates, settings
from raysplit.hf.checkpoint.earlier import set_aside
from raysplit.hf.checkpoint.resume import Resume
from raysplit.hf.train.context import TrainerMixin
from raysplit.hf.train.run import Run
from raysplit.safe_text import without_credentials


class Start:
    def __init__(self, trainer: TrainerMixin, run: Run | None, resume: Resume | None, stage: int) -> None:
        """Collective. It changes no file, and raises if a setting is refused."""
        self._trainer = trainer
        self._resume = resume
        self._context = trainer.raysplit
        self._rank = trainer.raysplit.comm.rank
        self._leads_its_node = trainer.args.local_process_index == 0
        self._stored = resume.manifest.settings if resume else {}
        self._rates: rates.Rates = ()

        given = settings.settings_of(trainer, run, resume.kept if resume else {})
        own = identity.identity_of(trainer, run.stream if run else None) if self._rank == 0 else None
        now = self._context.at("numbering the start").gather_json(own)[0]
        before = resume.manifest.identity if resume else {}
        if resume and resume.is_unasked:
            # Together, since a rank that left first would delete the download that the others still read.
            with self._context.at("checking the checkpoint").fail_together():
                _check_is_the_same_run(resume, given, now)
        if resume:
            identity.check_base_model(trainer.model, before, now, resume.source)
        self.has_other_data = bool(resume and not resume.is_a_retry and before and before["data"] != now["data"])
        self._changes = settings.compare(self._stored, given, self._context.not_given) if resume else ""
        self.has_new_schedule = settings.has_new_schedule(self._stored, given)
        self.has_new_rates = False
        self.is_over = resume is not None and resume.is_over
        of_its_model = {name: before[name] for name in self._context.began_from if before}
        self.manifest = replace(self._numbered(), settings=given, stage=stage, identity=now | of_its_model)

    def _numbered(self) -> Manifest:
        """Collective. The number is the time in milliseconds, so it grows even past starts that no node can see."""
        args, resume = self._trainer.args, self._resume
        with self._context.at("numbering the start").fail_together():
            self._before = storage.latest_start(args.output_dir) if self._leads_its_node else None
        known = [each.start + 1 for each in (self._before, resume and resume.manifest) if each]
        own = [max([time.time_ns() // 1_000_000, *known]), uuid.uuid4().hex]
        numbers, ids = zip(*self._context.at("numbering the start").gather_json(own), strict=True)
        manifest = Manifest(
            output_dir=args.output_dir,
            run=ids[0],
            start=max(numbers),
            fit=compat.fit_id(),
            is_pushed=bool(args.push_to_hub),
        )
        if resume is None:
            return manifest
        parent = resume.manifest
        return replace(
            manifest,
            step=parent.step,
            run=parent.run or manifest.run,
            parents=[*parent.parents, parent.order],
            began_from=without_credentials(resume.source),
        )

    @contextlib.contextmanager
    def owning_the_folder(self) -> Iterator[None]:
        """Collective. Inside, another run that has the same `output_dir` is refused."""
        folder = Path(self._trainer.args.output_dir)
        with contextlib.ExitStack() as stack:
            with self._context.at("taking output_dir").fail_together():
                if self._rank == 0:
                    stack.enter_context(folders.locked(folder, self.manifest.fit))
            yield

    def make_room(self) -> None:
        """Collective. Sets another run's files aside. The first node goes first, since all may share the folder."""
        for is_my_turn in (self._rank == 0, self._rank > 0):
            with self._context.at("setting an earlier run aside").working():
                if is_my_turn and self._leads_its_node and self._finds_another_run:
                    self._set_aside()

    @property
    def _finds_another_run(self) -> bool:
        if self._resume is None:
            return True
        is_inside = self._resume.original.resolve().parent == Path(self._trainer.args.output_dir).resolve()
        return not is_inside and self._before is not None and self._resume.manifest.run not in (None, self._before.run)

    def _set_aside(self) -> None:
        if place := set_aside(self._trainer, f"before-{self.manifest.start}"):
            logger.warning("%s held an earlier run. Its files are now in %s.", self._trainer.args.output_dir, place)

    def note_rates(self) -> None:
        """Call it once the optimizer and its scheduler are made, and before a checkpoint is loaded into them."""
        self._rates = rates.rates_of(self._trainer)
        kind = rates.kind_of_optimizer(self._trainer)
        self.manifest.settings["optimizer"] = kind
        if self._resume is not None and not (self._resume.state or {}).get("only_model"):
            rates.check_is_the_same_kind(self._stored, kind, self._rates)

    def begin(self) -> None:
        """Collective, once the checkpoint is loaded. From here on a plain resume goes on with this start."""
        with self._context.at("the start of training").fail_together():
            if self._resume is not None:
                self._apply_rates(self._resume)
                self._tell(self._resume)
            self.manifest = replace(self.manifest, settings={**self.manifest.settings, "rates": self._rates})
        with self._context.at("the start of training").fail_together():
            if self._leads_its_node:
                self.manifest.write(Path(self._trainer.args.output_dir, manifests.START_NAME), self._rank)

    def _apply_rates(self, resume: Resume) -> None:
        trainer = self._trainer
        stored = self._stored.get("rates")
        if (resume.state or {}).get("only_model"):
            return
        if resume.is_converted:
            rates.tell_groups_apart(trainer, stored or self._rates)
        if stored is None:
            loaded = rates.rates_of(trainer)
            if loaded != self._rates:
                self._changes += f" Kept: the optimizer's settings, {loaded[0]}, as the checkpoint has no manifest."
            self._rates = loaded
        elif stored != self._rates:
            rates.apply_rates(trainer, stored, self._rates)
            self.has_new_rates = True
            if not self._changed_arguments():
                self._changes += f" Applied: the optimizer's settings {stored[0]} -> {self._rates[0]}."
        elif unused := [name for name in self._changed_arguments() if name in ("learning_rate", "weight_decay")]:
            raise InputError(
                f"The new {unused[0]} is refused: the optimizer is not made from it. Make a new trainer, or change "
                "it where the optimizer is made, such as in DeepSpeed's config."
            )
        if self.has_new_rates or self.has_new_schedule or not trainer.is_deepspeed_enabled:
            rates.read_schedule_again(trainer)

    def _changed_arguments(self) -> list[str]:
        return [name for name in settings.RATES if self._stored.get(name) != self.manifest.settings.get(name)]

    def _tell(self, resume: Resume) -> None:
        if self._before and resume.manifest.run == self._before.run and resume.manifest.is_abandoned_by(self._before):
            self._changes += " The run had gone back to before this checkpoint, and now returns to it."
        said = f"Resuming from step {resume.step}, {resume.source}. {self._changes.strip()}".strip()
        if self._rank == 0:
            (logger.warning if self._changes or resume.is_unasked else logger.info)("%s", said)


def _check_is_the_same_run(resume: Resume, given: settings.Settings, now: identity.Identity) -> None:
    """A job that is submitted again under its name goes on. Raises if it may be a new run under an old name."""
    if changed := settings.differences(resume.manifest.settings, given):
        sign = f"had other settings ({', '.join(changed)})"
    elif found := identity.sign_of_another_run(resume.manifest.identity, now):
        sign = found
    elif resume.ends_its_run and not resume.has_later_stages:
        sign = f"has finished, at step {resume.step}"
    else:
        return
    raise InputError(
        f"This RunConfig name belongs to an earlier run, which {sign}. For a new run, choose another name. "
        "To go on with that one, call train(resume_from_checkpoint=True)."
    )
