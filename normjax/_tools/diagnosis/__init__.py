"""What `diagnose` computes.

While a model is traced, `summaries` leaves a note of each norm layer's input, and `positions` says
whose it is. `observing` runs the batches, and has the monitor carry those notes out beside its own
readings. `causes` judges one layer's statistics by their `distances`, and `overflows` finds where
values stop being finite. `verdict` joins these into a `report`, which `text` and `figure` show.
"""
