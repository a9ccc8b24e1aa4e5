"""What a check found, as data, as a table and as JSON."""

import dataclasses
import json
import math
import os
import pathlib
from collections.abc import Sequence
from typing import Any, Literal

Aspect = Literal["reverse", "forward", "agreement", "values"]
Verdict = Literal["pass", "fail", "surrogate", "inconclusive"]
OUTPUT = "output"  # the name under which a function's values are reported
_HEADER = (
    "argument",
    "mode",
    "verdict",
    "error",
    "resolution",
    "worst at",
    "actual",
    "expected",
    "against",
)


@dataclasses.dataclass(frozen=True)
class Finding:
    """One row of a report: one argument in one mode.

    Attributes:
        argument: The parameter's name, followed by the path within it; or "output".
        mode: "reverse", "forward", "agreement" between those two, or "values" for the output.
        verdict: "pass", "fail", "inconclusive", or "surrogate" for a gradient that differs from the
            derivative only by a `stop_gradient` or a straight-through rule, and agrees in sign and
            rough size with the function's jumps.
        error: The largest `|actual - expected| / (|expected| + rms(expected))`.
        resolution: The smallest error, on that scale, that the check could tell from rounding. A
            row that passes has no error above it, and one that fails has.
        index: Where the error is largest: in the argument, or else in output number `output`.
        output: The number of the floating-point output that `index` points into, if it does.
        actual: What the function's derivative gave there, for a seeded random probe.
        expected: What it should have given.
        method: What the derivative was compared with.
        hint: The pattern of the error where it is plain, or why there is no verdict.
        order: 1, or 2 for the derivative of the gradient.

    Example:
        >>> import jax.numpy as jnp
        >>> from normjax.verify import check_gradients
        >>> finding = check_gradients(lambda x: jnp.sin(x), jnp.arange(3.0)).findings[0]
        >>> finding.argument, finding.mode, finding.verdict, finding.error < 1e-6
        ('x', 'reverse', 'pass', True)
    """

    argument: str
    mode: Aspect
    verdict: Verdict
    error: float | None = None
    resolution: float | None = None
    index: tuple[int, ...] | None = None
    output: int | None = None
    actual: float | None = None
    expected: float | None = None
    method: str = ""
    hint: str = ""
    order: int = 1


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of a check, which prints as a table and is true only if it is `ok`.

    Attributes:
        findings: A `Finding` for each argument and mode.
        notes: Remarks on the check as a whole, such as a mode that the function lacks.
        output_error: The error of the function's values against the reference's, or else against
            its own in float64, on the scale of `Finding.error`.
        seed: The seed that repeats this check.
        allow_surrogates: Whether a "surrogate" verdict counts as a pass.

    Example:
        >>> import jax
        >>> from normjax.verify import check_gradients
        >>> report = check_gradients(lambda a, b: a * jax.lax.stop_gradient(b), 2.0, 3.0)
        >>> report.ok, report.failed
        (False, ('b',))
    """

    findings: tuple[Finding, ...]
    notes: tuple[str, ...] = ()
    output_error: float | None = None
    seed: int = 0
    allow_surrogates: bool = False

    @property
    def ok(self) -> bool:
        """Whether every argument passed: none failed, and none was inconclusive."""
        return bool(self.findings) and not self.failed and not self.inconclusive

    @property
    def failed(self) -> tuple[str, ...]:
        """The names of the arguments whose derivative is wrong, and "output" if a value is."""
        return self._with("fail") if self.allow_surrogates else self._with("fail", "surrogate")

    @property
    def inconclusive(self) -> tuple[str, ...]:
        """The names of the other arguments that did not pass, because the check could not tell."""
        failed = self.failed
        return tuple(name for name in self._with("inconclusive") if name not in failed)

    def _with(self, *verdicts: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(f.argument for f in self.findings if f.verdict in verdicts))

    def to_dict(self) -> dict[str, Any]:
        """Gives the report as plain data, with strings for NaN and infinity, which JSON lacks."""
        summary = {"ok": self.ok, "failed": self.failed, "inconclusive": self.inconclusive}
        return plain_data(summary | dataclasses.asdict(self))

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """Gives the report as JSON text.

        Args:
            path: A file to write the text to as well.
        """
        text = json.dumps(self.to_dict(), indent=2) + "\n"
        if path is not None:
            pathlib.Path(path).write_text(text, encoding="utf-8")
        return text

    def __bool__(self) -> bool:
        return self.ok

    def _headline(self) -> str:
        of_values = {each.verdict for each in self.findings if each.mode == "values"}
        of_gradients = tuple(each for each in self.findings if each.mode != "values")
        gradients = dataclasses.replace(self, findings=of_gradients)

        sentences = []
        if "fail" in of_values:
            sentences.append("The values differ.")
        elif "inconclusive" in of_values:
            sentences.append("The values are inconclusive.")

        accepted = [name for name in gradients._with("surrogate") if name not in gradients.failed]
        parts = []
        for words, names in [
            ("wrong", gradients.failed),
            ("inconclusive", gradients.inconclusive),
            ("surrogates, checked only for sign and rough size,", accepted),
        ]:
            if names:
                parts.append(f"{words} for {', '.join(names)}")
        if parts:
            sentences.append(f"Gradients are {' and '.join(parts)}.")
        if sentences:
            return " ".join(sentences)
        return "Gradients are right." if of_gradients else "Values are right."

    def __repr__(self) -> str:
        lines = [self._headline(), *table([_HEADER, *map(_cells, self.findings)])]
        modes_by_hint: dict[tuple[str, str], list[str]] = {}
        for finding in self.findings:
            if finding.hint:
                modes_by_hint.setdefault((finding.argument, finding.hint), []).append(
                    _mode(finding)
                )
        for (name, hint), modes in modes_by_hint.items():
            lines.append(f"{name} ({', '.join(modes)}): {hint}")
        return "\n".join([*lines, *self.notes])


def _mode(finding: Finding) -> str:
    return finding.mode if finding.order == 1 else f"{finding.mode}, order {finding.order}"


def _cells(finding: Finding) -> tuple[str, ...]:
    where = "" if finding.index is None else str(list(finding.index))
    return (
        finding.argument,
        _mode(finding),
        finding.verdict.upper() if finding.verdict == "fail" else finding.verdict,
        number(finding.error),
        number(finding.resolution),
        where if finding.output is None else f"output {finding.output} {where}",
        number(finding.actual, ".7g"),
        number(finding.expected, ".7g"),
        finding.method,
    )


def number(value: float | None, style: str = ".1e") -> str:
    return "" if value is None else format(value, style)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def plain_data(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: plain_data(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain_data(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
