"""The round protocol and the iterator built on it."""
