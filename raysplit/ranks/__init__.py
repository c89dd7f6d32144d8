"""The ranks' private group: meeting, and failing together."""
