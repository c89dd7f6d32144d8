"""What the oldest releases cannot do. `tests/hf/test_upstream.py` checks that no other release lacks these."""

import pytest

from raysplit.health.seams import lost_features

FEATURES = {"fsdp": "FSDP2", "ulysses": "Ulysses", "ulysses_zero3": "Ulysses"}


def skip_if_too_old_for(engine):
    if release := lost_features().get(FEATURES.get(engine)):
        pytest.skip(f"{release} cannot do {FEATURES[engine]}")
