"""What traces functions and replays them: wider, longer, or without their derivative rules.

Nothing here reaches a verdict. It builds the versions of a function that the judges run.
"""
