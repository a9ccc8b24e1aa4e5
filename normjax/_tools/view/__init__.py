"""One view of a model, free of any framework, which the tools read and change.

`kinds` says what each kind of layer is to the tools, `model` is the view itself, and `paths` spells
the places in a model. `nnx/_view.py` and `linen/_view.py` supply it, and write changes back.
"""
