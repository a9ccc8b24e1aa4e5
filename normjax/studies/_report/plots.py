"""A run's plots."""

import itertools
from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from normjax.studies._record import Record
from normjax.studies._report.drawing import MOST_PANELS, SCORES, band, history, panels, png, score
from normjax.studies._report.results import Setting
from normjax.studies._report.text import show
from normjax.studies._sweep import Sweep, Trial

_LINE_STYLES = ("-", "--", ":", "-.")
_WORDS = {"batch_size": "batch", "warmup_steps": "warm-up", "learning_rate": "learning rate"}


def draw(config: Sweep, settings: list[Setting]) -> Iterator[tuple[str, bytes]]:
    """Each plot that the config calls for, as a file name and a PNG image."""
    chosen = [setting for setting in settings if setting.chosen]

    def having(metric: str, among: list[Setting]) -> list[Setting]:
        return [setting for setting in among if metric in setting.records[0].rows[0]]

    for name, plot, shown in (
        ("curves", _curves, settings),
        ("batch_size", _batch_size, chosen if len(config.train.batch_size) > 1 else []),
        ("percentiles", _percentiles, having("percentile_50", chosen)),
        ("layer_gradients", _layer_gradients, having("gradient_norm_1", settings)),
        ("monitor", _monitor, [setting for setting in settings if _monitored_norms(setting)]),
        ("stages", _stages, having("stages_difference", chosen)),
    ):
        if shown:
            yield f"{name}.png", png(config.title, plot, config, shown)


def _describe(config: Sweep, trial: Trial, *axes: str) -> list[str]:
    """The trial's values of those of `axes` that the config sweeps."""
    return [f"{_WORDS[a]} {getattr(trial, a)}" for a in axes if len(getattr(config.train, a)) > 1]


def _style(config: Sweep, trial: Trial, *axes: str) -> dict[str, Any]:
    """Colour by norm and variant, and dashes by warm-up, with `axes` named in the label."""
    norm = "no norm" if trial.norm == "none" else f"{trial.norm} norm"
    variant = [f"{key} {show(key, value)}" for key, value in trial.variant]
    lines: list[Any] = list(itertools.product(config.model.norm, config.variants))
    round_, color = divmod(lines.index((trial.norm, config.at(trial.setting))), 10)
    warmups = config.train.warmup_steps
    dashes = round_ * len(warmups) + warmups.index(trial.warmup_steps)
    return {
        "color": f"C{color}",
        "linestyle": _LINE_STYLES[dashes % len(_LINE_STYLES)],
        "label": ", ".join([norm, *variant, *_describe(config, trial, *axes)]),
    }


def _curves(config: Sweep, settings: list[Setting]) -> Figure:
    """A row for each batch size and learning rate."""
    points = list(itertools.product(config.train.batch_size, config.train.learning_rate))
    statistics = any("moving_mean" in setting.records[0].rows[0] for setting in settings)
    figure, grid = panels(len(points), 3 + statistics, width=4.2, sharey="col")
    metric = score(settings)
    label, scale = SCORES[metric]
    for setting in settings:
        trial = setting.trial
        index = points.index((trial.batch_size, trial.learning_rate))
        if index >= MOST_PANELS:
            continue
        row, style = grid[index], _style(config, trial, "warmup_steps")
        if setting.diverged:
            style["label"] += f" ({setting.diverged} of {len(setting.records)} diverged)"
        history(row[0], setting.finished, "train_loss", **style)
        history(row[1], setting.finished, metric.replace("test", "validation"), scale, **style)
        history(row[2], setting.finished, metric, scale, **style)
        where = ", ".join(_describe(config, trial, "batch_size", "learning_rate"))
        row[0].set(ylabel="training loss", title=where)
        row[1].set(ylabel=label.replace("test", "validation"), title=where)
        row[2].set(ylabel=label, title=where)
        if row[0] is grid[0, 0] or any(other.diverged for other in settings):
            row[0].legend(fontsize="small")
        if setting.final("moving_mean").size and not row[3].lines:
            _statistics(row[3], setting.finished[0])
    return figure


def _statistics(axes: Axes, record: Record) -> None:
    for name, color in (("mean", "C1"), ("std", "C2")):
        dots: dict[str, Any] = {"linestyle": "", "marker": ".", "label": f"batch {name}"}
        history(axes, [record], f"batch_{name}", start=0, color=color, **dots)
        history(axes, [record], f"moving_{name}", start=0, color=color, label=f"moving {name}")
    axes.set_ylabel("first batch norm, first channel")
    axes.legend(fontsize="small")


def _batch_size(config: Sweep, settings: list[Setting]) -> Figure:
    figure, ((axes,),) = panels(1, 1, width=7)
    metric = score(settings)
    is_accuracy = metric == "test_accuracy"
    lines: dict[Trial, list[Setting]] = {}
    for setting in settings:
        others = setting.trial.setting._replace(batch_size=0, learning_rate=0)
        lines.setdefault(others, []).append(setting)
    for line, name in itertools.product(lines.values(), (metric, f"recalibrated_{metric}")):
        line.sort(key=lambda setting: setting.trial.batch_size)
        if line[0].final(name).size:
            style = _style(config, line[0].trial, "warmup_steps") | {"marker": "o"}
            if name != metric:
                style |= {"color": "C9", "marker": "s", "label": f"{style['label']}, recalibrated"}
            errors = [100 * (1 - s.final(name)) if is_accuracy else s.final(name) for s in line]
            band(axes, [setting.trial.batch_size for setting in line], errors, **style)
    sizes = config.train.batch_size
    label = "test error (%)" if is_accuracy else SCORES[metric][0]
    axes.set(xscale="log", xlabel="batch size", ylabel=label)
    axes.set_xticks(sizes, [str(size) for size in sizes])
    axes.minorticks_off()
    axes.invert_xaxis()
    axes.legend()
    return figure


def _percentiles(config: Sweep, settings: list[Setting]) -> Figure:
    """A panel for each trial: their units are unrelated, so a mean would hide the drift."""
    columns = max(len(setting.trials) for setting in settings)
    figure, grid = panels(len(settings), columns, width=3.6, sharey=True)
    for row, setting in zip(grid, settings, strict=False):
        style = _style(config, setting.trial, "batch_size", "warmup_steps", "learning_rate")
        for axes, trial, record in zip(row, setting.trials, setting.records, strict=False):
            for q, dashes in ((85, "--"), (50, "-"), (15, ":")):
                line: dict[str, Any] = style | {"linestyle": dashes, "label": f"{q}th percentile"}
                history(axes, [record], f"percentile_{q}", start=0, **line)
            fold = "" if trial.fold is None else f", fold {trial.fold}"
            axes.set_title(
                f"{style['label']}, seed {trial.seed}{fold}", fontsize="medium", wrap=True
            )
        row[0].set_ylabel("input of one last-layer unit")
        row[0].legend(fontsize="small")
    return figure


def _layer_gradients(config: Sweep, settings: list[Setting]) -> Figure:
    figure, ((axes,),) = panels(1, 1, width=7)
    # Learning rate and warm-up have had no effect yet at step 0.
    firsts = {s.trial._replace(warmup_steps=0, learning_rate=0): s for s in reversed(settings)}
    for setting in firsts.values():
        first_rows = [record.rows[0] for record in setting.records]
        layers = range(1, 1 + sum(name.startswith("gradient_norm_") for name in first_rows[0]))
        norms = [[row[f"gradient_norm_{layer}"] for row in first_rows] for layer in layers]
        band(axes, layers, norms, marker="o", **_style(config, setting.trial, "batch_size"))
    axes.set(xlabel="layer", ylabel="gradient norm at initialization", ylim=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(reverse=True)
    return figure


def _monitored_norms(setting: Setting) -> list[str]:
    prefix = "monitor/input_max/"
    names = setting.records[0].rows[0]
    return sorted(name.removeprefix(prefix) for name in names if name.startswith(prefix))


def _monitor(config: Sweep, settings: list[Setting]) -> Figure:
    """A row for each setting's first trial, even if it diverged, and a line for each norm."""
    figure, grid = panels(len(settings), 2, width=5.5)
    fields = {"input_max": "largest input", "gradient_rms": "RMS of the gradient"}
    for row, setting in zip(grid, settings, strict=False):
        norms = _monitored_norms(setting)
        for axes, (field, label) in zip(row, fields.items(), strict=True):
            for index, norm in enumerate(norms):
                line: dict[str, Any] = {"color": f"C{index % 10}", "label": norm}
                history(axes, setting.records[:1], f"monitor/{field}/{norm}", start=0, **line)
            axes.set(ylabel=label, yscale="log")
            # The default labels are formulas, which `png` turns off.
            axes.yaxis.set_major_formatter(LogFormatter())
            axes.yaxis.set_minor_formatter(LogFormatter())
        row[0].set_title(setting.name, fontsize="medium", wrap=True)
        if len(norms) <= 10:  # More would share colours.
            row[0].legend(fontsize="small")
    return figure


def _stages(config: Sweep, settings: list[Setting]) -> Figure:
    figure, ((loss, difference),) = panels(1, 2)
    for setting in settings:
        style = _style(config, setting.trial, "batch_size", "warmup_steps", "learning_rate")
        line: dict[str, Any] = style | {"label": f"{style['label']}: jax.grad and optax"}
        dots: dict[str, Any] = style | {"label": f"{style['label']}: stages", "linestyle": ""}
        history(loss, setting.finished, "test_loss", **line)
        history(loss, setting.finished, "stages_test_loss", marker=".", **dots)
        history(difference, setting.finished, "stages_difference", **style)
    loss.set_ylabel("test loss")
    loss.legend(fontsize="small")
    difference.set(ylabel="largest difference in any variable", ylim=0)
    return figure
