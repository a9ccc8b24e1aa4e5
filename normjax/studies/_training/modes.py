"""Finding out whether a model is worse with its moving statistics than with the batch's."""

import numpy as np

from normjax.studies._data import Dataset
from normjax.studies._models.network import Variables
from normjax.studies._training.learner import EVALUATION_BATCH, Learner
from normjax.studies._training.objective import summarize

_EXAMPLES = 512
# The modes disagree if inference has a loss over ratio * training's + margin, or loses accuracy.
_LOSS_RATIO = 1.2
_LOSS_MARGIN = 0.03
_ACCURACY_MARGIN = 0.1


def diagnosis(learner: Learner, variables: Variables, data: Dataset) -> str | None:
    """What `diagnose` says, if the two modes disagree on the same training examples."""
    if not learner.network.has_batch_norms:
        return None
    examples = data.train.take(slice(_EXAMPLES))
    inference = summarize(learner.scores(variables, examples), examples.labels, data)
    scores = learner.scores(variables, examples, by_batch_statistics=True)
    training = summarize(scores, examples.labels, data)

    accuracy_lost = training.get("accuracy", 0) - inference.get("accuracy", 0)
    loss_agrees = inference["loss"] <= _LOSS_RATIO * training["loss"] + _LOSS_MARGIN
    if loss_agrees and accuracy_lost <= _ACCURACY_MARGIN:
        return None

    def score(variables: Variables) -> float:
        scores = learner.scores(variables, data.validation)
        means = summarize(scores, data.validation.labels, data)
        return means["accuracy"] if data.classes else -means["rmse"]

    size = min(EVALUATION_BATCH, examples.size)
    count = examples.size // size
    batches = np.split(examples.inputs[: count * size], count)
    try:
        report = learner.network.diagnose(variables, batches, score)
    except Exception as error:
        # The trial's last checkpoint is not yet saved, and must not be lost for a report's sake.
        report = f"It could not examine this model: {error!r}"
    scored_by = "the accuracy" if data.classes else "minus the RMSE"
    return (
        f"On {examples.size} training examples the loss is {training['loss']:.3f} in training "
        f"mode, and {inference['loss']:.3f} in inference mode.\n"
        f"`diagnose` reports, with {scored_by} on the validation split as its score:\n\n{report}"
    )
