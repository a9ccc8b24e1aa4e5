"""What a study's config may hold."""

from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    model_validator,
)

from normjax.studies import _limits as limits

T = TypeVar("T")


def any_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _distinct(values: tuple[T, ...]) -> tuple[T, ...]:
    if not values or len(set(values)) < len(values):
        got = limits.brief(list(values))
        raise ValueError(f"needs one or more values with no repeats, got {got}")
    return values


def _hashable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if not isinstance(value, str | int | float):
        raise ValueError(f"takes numbers, text, booleans and lists, got {limits.brief(value)}")
    return value


def _number_as_name(value: Any) -> Any:
    return str(value) if type(value) is int else value


Choice = Annotated[T, BeforeValidator(any_case)]
Several = Annotated[tuple[T, ...], BeforeValidator(_as_tuple)]
Axis = Annotated[tuple[T, ...], BeforeValidator(_as_tuple), AfterValidator(_distinct)]
Count = Annotated[int, Field(ge=1)]
Steps = Annotated[int, Field(ge=0, le=limits.STEPS)]
Width = Annotated[int, Field(ge=1, le=limits.WIDTH)]
Widths = Annotated[Several[Width], Field(min_length=1, max_length=limits.LAYERS)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(gt=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
ColumnName = Annotated[str, Field(min_length=1), BeforeValidator(_number_as_name)]

OwnNorm = Literal["mean-std", "local-response", "batch-renorm", "running", "weight", "spectral"]
FeatureNorm = Literal["none", "batch", "layer", "rms", "group", OwnNorm]
ImageNorm = Literal[FeatureNorm, "instance"]
Measure = Literal[
    "statistics", "percentiles", "recalibrated", "layer-gradients", "stages", "monitor"
]
Task = Literal["classification", "regression", "inferred"]

BATCH_NORMS = ("batch", "batch-renorm")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A section that an earlier release pickled gets the defaults of the keys it lacks."""
        super().__setstate__(state)
        for name, field in type(self).model_fields.items():
            if name not in vars(self):
                vars(self)[name] = field.get_default(call_default_factory=True)


class _Splits(Section):
    validation_fraction: Share = 0.1
    folds: Annotated[int, Field(ge=2, le=limits.FOLDS)] | None = None
    split_seed: Seed | None = None
    # No key of a config: `Sweep.at` sets it, so that a trial's `[data]` names that trial's data.
    _fold: int = PrivateAttr(0)

    @property
    def fold(self) -> int:
        return self._fold

    def in_fold(self, fold: int) -> Self:
        section = self.model_copy()
        section._fold = fold
        return section

    def in_each_fold(self) -> list[Self]:
        return [self.in_fold(fold) for fold in range(self.folds or 1)]

    @property
    def stratified(self) -> bool:
        """Whether a key asks for scikit-learn's splits, in place of one fixed shuffle."""
        keys = (self.folds, self.split_seed, getattr(self, "group", None))
        return any(key is not None for key in keys)


class _Data(_Splits):
    test_fraction: Share = 0.2


class DigitsData(_Data):
    kind: Literal["digits"]


class FashionMnistData(_Splits):
    kind: Literal["fashion-mnist"]
    path: str | None = None


class TextData(_Data):
    kind: Literal["text"]
    path: str | None = None
    context: Count = 32


class NpzData(_Data):
    kind: Literal["npz"]
    path: str
    task: Choice[Task] | None = None
    group: str | None = None
    channels: Choice[Literal["first", "last"]] | None = None
    standardize: bool = True


class ImagesData(_Data):
    kind: Literal["images"]
    path: str
    size: Count | None = None
    standardize: bool = True


class CsvData(_Data):
    kind: Literal["csv"]
    path: str
    label: ColumnName
    group: ColumnName | None = None
    task: Choice[Task] | None = None
    ignore: Several[ColumnName] = ()
    keep: Several[ColumnName] = ()
    categories: Several[ColumnName] = ()
    header: bool = True
    names: Several[ColumnName] = ()
    delimiter: Literal[",", ";", "\t", "|"] | None = None
    decimal: Literal[".", ","] | None = None
    standardize: bool = True


class _Model(Section):
    library: Choice[Literal["normjax", "flax"]] = "normjax"


class NormOptions(_Model):
    groups: Width = 4
    momentum: Annotated[float, Field(ge=0, le=1)] = 0.9
    debias: bool = False
    r_max: Annotated[float, Field(ge=1)] = 3.0
    d_max: Annotated[float, Field(ge=0)] = 5.0
    renorm_warmup_steps: Steps = 0


class _Blocks(NormOptions):
    activation: Choice[Literal["relu", "gelu", "silu", "sigmoid", "tanh"]] = "relu"
    init_std: Positive | None = None


class MlpModel(_Blocks):
    kind: Literal["mlp"]
    norm: Axis[Choice[FeatureNorm]]
    widths: Widths = (100, 100)


class ConvNetModel(_Blocks):
    kind: Literal["convnet"]
    norm: Axis[Choice[ImageNorm]]
    widths: Widths = (16, 32, 64)
    stride: Width = 2
    first_stride: Width = 1


class TransformerModel(_Model):
    kind: Literal["transformer"]
    norm: Axis[Choice[Literal["post-layer", "pre-layer", "post-rms", "pre-rms"]]]
    width: Width = 64
    depth: Annotated[int, Field(ge=1, le=limits.LAYERS)] = 4
    heads: Count = 2


class FactoryModel(NormOptions):
    kind: Literal["factory"]
    factory: str
    norm: Axis[Choice[ImageNorm]]
    options: dict[str, Annotated[Any, AfterValidator(_hashable)]] = Field(default_factory=dict)


DataConfig = DigitsData | FashionMnistData | TextData | NpzData | CsvData | ImagesData
ModelConfig = MlpModel | ConvNetModel | TransformerModel | FactoryModel


class Train(Section):
    steps: Annotated[Steps, Field(ge=1)] | None = None
    epochs: Annotated[Positive, Field(le=limits.STEPS)] | None = None
    extended_from: Several[Positive] = ()
    optimizer: Choice[Literal["adam", "sgd"]] = "adam"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    schedule: Choice[Literal["constant", "linear", "cosine"]] = "constant"
    batch_size: Axis[Count] = (32,)
    learning_rate: Axis[Positive] = (1e-3,)
    warmup_steps: Axis[Steps] = (0,)
    seed: Axis[Seed] = (0,)
    reference_batch_size: Count | None = None
    evaluations: Count = 10
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 30.0
    measure: Several[Choice[Measure]] = ()

    @property
    def length(self) -> float:
        """In steps or in epochs, whichever is given."""
        return self.steps or self.epochs or 0


class Config(Section):
    """A config with one value for each key, but for the five that are always an `Axis`."""

    title: Annotated[str, Field(max_length=limits.TITLE_CHARACTERS)] = "Study"
    data: Annotated[DataConfig, Field(discriminator="kind")]
    model: Annotated[ModelConfig, Field(discriminator="kind")]
    train: Train

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        faults = _data_faults(self.data) + _model_faults(self) + _train_faults(self)
        if faults:
            raise ValueError("\n  ".join(faults))
        return self


def _data_faults(data: DataConfig) -> list[str]:
    if isinstance(data, CsvData) and data.names and data.header:
        return ["data.names is for a file with no header, so it needs data.header = false"]
    return []


def _model_faults(config: Config) -> list[str]:
    model, faults = config.model, []
    if model.kind != "factory" and (model.kind == "transformer") != (config.data.kind == "text"):
        faults.append(
            'model.kind "transformer" and data.kind "text" go only with each other, '
            f'got "{model.kind}" and "{config.data.kind}"'
        )
    if isinstance(model, TransformerModel):
        if model.width % model.heads:
            faults.append(f"model.heads ({model.heads}) must divide model.width ({model.width})")
    elif (
        isinstance(model, _Blocks)
        and "group" in model.norm
        and any(width % model.groups for width in model.widths)
    ):
        faults.append(
            f"model.groups ({model.groups}) must divide each of model.widths {list(model.widths)}"
        )
    if model.library == "flax":
        own = [norm for norm in model.norm if norm in get_args(OwnNorm)]
        if own:
            faults.append(f'model.norm {own} needs model.library = "normjax"')
        if isinstance(model, NormOptions) and model.debias:
            faults.append('model.debias needs model.library = "normjax"')
    return faults


def _train_faults(config: Config) -> list[str]:
    model, train, faults = config.model, config.train, []
    lengths = [*train.extended_from, train.length]
    if (train.steps is None) == (train.epochs is None):
        faults.append("give exactly one of train.steps and train.epochs")
    elif lengths != sorted(set(lengths)):
        faults.append("train.extended_from must rise, and stay below train.steps or train.epochs")
    plain_sgd = train.optimizer == "sgd" and not train.momentum and not train.weight_decay
    batch_norm = any(norm in BATCH_NORMS for norm in model.norm)
    needs = {
        "statistics": (
            batch_norm and model.kind != "factory",
            '"batch" in model.norm, and an "mlp" or "convnet"',
        ),
        "recalibrated": (
            batch_norm and model.library == "normjax",
            '"batch" in model.norm, and model.library = "normjax"',
        ),
        "monitor": (set(model.norm) != {"none"}, "a norm to read at, in model.norm"),
        "percentiles": (model.kind == "mlp", 'model.kind = "mlp"'),
        "layer-gradients": (model.kind == "transformer", 'model.kind = "transformer"'),
        "stages": (
            isinstance(model, MlpModel)
            and set(model.norm) <= {"batch", "layer", "group"}
            and not model.debias
            and plain_sgd,
            'an "mlp" with "batch", "layer" or "group" norm, no debias, and "sgd" with no momentum '
            "or decay",
        ),
    }
    for measure in train.measure:
        met, need = needs[measure]
        if not met:
            faults.append(f'train.measure "{measure}" needs {need}')
    return faults
