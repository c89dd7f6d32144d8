"""Reading a source: rows come from its shard, get their places, are transformed, and wait in a pool."""
