"""A hook for the workers of a submitted job: each writes the rows that send it a gradient to its host's /mnt."""

import json
import os
import time

import wrapt


def install():
    from raysplit.cli.launch import quieten

    quieten()  # the command's own hook, which this one takes the place of
    wrapt.register_post_import_hook(_watch, "raysplit.hf.train.trainer")


def _watch(module):
    train = module.Prepared.train

    def noting(trainer, *arguments, **keywords):
        from tests.helpers.watching import watch_gradients

        began = time.time()

        def write(batch):
            with open(f"/mnt/{os.getpid()}.batches", "a") as file:
                print(json.dumps({**vars(batch), "began": began, "world": trainer.args.world_size}), file=file)
            time.sleep(0.3)  # so that the test has time to act between updates

        watch_gradients(trainer, write)
        return train(trainer, *arguments, **keywords)

    module.Prepared.train = noting
