"""Runs a plugin in a worker process, so that the caller outlives a hang or a crash."""
