"""The watchdog's default limits. They stand apart so that `raysplit --help` can show them without importing torch."""

TIMEOUT_S = 600.0
STARTUP_TIMEOUT_S = 1500.0
