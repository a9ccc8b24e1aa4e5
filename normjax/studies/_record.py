"""What a trial has measured so far."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass
class Record:
    rows: list[dict[str, float]]
    """The metrics of each evaluation, the first at step 0."""
    status: Literal["running", "finished", "diverged"] = "running"
    implementations: list[str] = field(default_factory=list)
    """What computed the norms: more than one if the trial was resumed on another machine."""
    diagnosis: str | None = None
    """Of a finished trial whose batch norms give other results in inference than in training."""
    divergence: str | None = None
    """Of a trial that diverged: where that began. Its first line says it in short."""

    @property
    def step(self) -> int:
        return int(self.rows[-1]["step"])

    @property
    def ended(self) -> bool:
        return self.status != "running"

    def extend_to(self, steps: int) -> None:
        if self.status == "finished" and self.step < steps:
            self.status, self.diagnosis = "running", None

    def ran_on(self, implementation: str) -> None:
        if implementation not in self.implementations:
            self.implementations.append(implementation)
