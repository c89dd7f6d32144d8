"""Which rows have been trained, and the stored state that says so."""
