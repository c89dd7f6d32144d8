"""Runs as each Python starts that a test has started."""

import os
import sys

import warm


def fit_to_host():
    """On a test host, torch's own groups stand in for NCCL, which finds the network by itself.

    They get their interface only while they are being made, so raysplit's private group has to find its own way.
    """
    if "TEST_HOST" in os.environ:
        import wrapt

        wrapt.register_post_import_hook(_give_torchs_groups_the_interface, "torch.distributed.distributed_c10d")


def _give_torchs_groups_the_interface(module):
    make = module._new_process_group_helper

    def with_the_interface(*arguments, **keywords):
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        try:
            return make(*arguments, **keywords)
        finally:
            del os.environ["GLOO_SOCKET_IFNAME"]

    module._new_process_group_helper = with_the_interface


if sys.orig_argv[1:]:
    warm.hand_over()
fit_to_host()
