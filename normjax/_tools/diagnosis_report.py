"""The module under which released pickles look for a `Diagnosis`."""

from normjax._tools.diagnosis.report import Diagnosis
from normjax._tools.diagnosis.rows import LayerDiagnosis

__all__ = ["Diagnosis", "LayerDiagnosis"]
