"""Validating a config, and saying what is wrong with it in the user's terms."""

import difflib
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from normjax.studies._config import Config, DataConfig, ModelConfig, Section, Train, any_case
from normjax.studies._errors import StudyError
from normjax.studies._limits import brief

_FAULTS_SHOWN = 20
_KINDS: dict[str, dict[str, type[Section]]] = {
    section: {get_args(cls.model_fields["kind"].annotation)[0]: cls for cls in get_args(union)}
    for section, union in (("data", DataConfig), ("model", ModelConfig))
}


def validate(raw: dict[str, Any], source: object) -> Config:
    """Reports every fault at once."""
    raw = dict(raw)
    if isinstance(raw.get("model"), dict) and "factory" in raw["model"]:
        raw["model"] = {"kind": "factory", **raw["model"]}
    for section in _KINDS:
        if isinstance(raw.get(section), dict) and "kind" in raw[section]:
            raw[section] = {**raw[section], "kind": any_case(raw[section]["kind"])}
    try:
        return Config.model_validate(raw)
    except ValidationError as error:
        raise invalid(source, *map(_describe, error.errors()[:_FAULTS_SHOWN])) from None


def invalid(source: object, *faults: str) -> StudyError:
    return StudyError("\n  ".join([f"{source} is not valid:", *faults]))


def _describe(fault: ErrorDetails) -> str:
    place = [part for part in fault["loc"] if isinstance(part, str)]
    owner: type[Section] = Train if len(place) > 1 else Config
    if len(place) > 1 and place[0] in _KINDS:
        owner = _KINDS[place[0]][place.pop(1)]  # Pydantic puts the kind after the section.
    key = ".".join(place)
    match fault["type"]:
        case "extra_forbidden":
            return f"{key}: unknown key. {_suggest(place[-1], owner)}"
        case "missing":
            return f"{key}: is required"
        case "union_tag_not_found":
            return f"{key}.kind: is required, and one of {list(_KINDS[key])}"
        case "union_tag_invalid":
            got = brief(fault["ctx"]["tag"])
            return f"{key}.kind: must be one of {list(_KINDS[key])}, got {got}"
        case "model_type" | "model_attributes_type":
            return f"{key}: must be a table, headed [{key}], got {brief(fault['input'])}"
        case "less_than_equal" if fault["ctx"]["le"] > 1:
            return f"{key}: {brief(fault['input'])} is over the limit of {fault['ctx']['le']:,.0f}"
        case "value_error":
            return f"{key}: {fault['ctx']['error']}".removeprefix(": ")
    return f"{key}: {fault['msg'].removeprefix('Input ')}, got {brief(fault['input'])}"


def _suggest(key: str, owner: type[Section]) -> str:
    known = list(owner.model_fields)
    nearest = difflib.get_close_matches(key.lower()[:100], known, n=1, cutoff=0)[0]
    homes = ["[train]"] if key in Train.model_fields else []
    for section, kinds in _KINDS.items():
        having = [kind for kind, cls in kinds.items() if key in cls.model_fields]
        if len(having) == len(kinds):
            homes.append(f"[{section}]")
        else:
            homes += [f'[{section}] of kind "{kind}"' for kind in having]
    elsewhere = f" ({key!r} is a key of {' and '.join(homes)}.)" if homes else ""
    return f"The nearest known key is {nearest!r}.{elsewhere}"
