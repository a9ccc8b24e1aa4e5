"""The judges, which work from numbers alone.

Each is handed arrays, or functions that it can only run, and returns a `Judgement`. None reads a
trace, and none decides what to trust: `_pipeline` does that.
"""
