"""Which rows a run trained in which update, and why it left others out. It needs neither torch nor Ray."""
