"""Decides what to trust, and runs the judges in order. `stages.py` has the whole sequence."""
