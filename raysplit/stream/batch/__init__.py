"""From a schedule to batches: rows move to their ranks, are collated, yielded and counted."""
