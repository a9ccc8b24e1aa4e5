"""Decides what to trust, and runs the judges in order. `stages.py` has the whole sequence.

    Case        the user's function as one of real arrays, from `_inputs`
    Subject     the case, with the modes that run and its wider versions, from `_programs`
    Truth       what its derivative should be: a reference's, or its own without its rules
    Standings   a `Judgement` for each leaf and mode, from `_numbers`; each stage returns new ones
    Report      the standings as rows

A kernel's saved arrays cannot be run again, so `dumps.py` takes them along a shorter way.
"""
