"""A list's options as form inputs, shared by the playground, scenarios and experiments.

Inputs hold text, so that a page with an error shows again exactly what was typed.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from warmfm import limits
from warmfm.dashboard.conditions import (
    ConditionRow,
    format_json,
    join_conditions,
    parse_json_number,
    parse_json_object,
    split_conditions,
)
from warmfm.dashboard.pin_rows import PinRow, apply_pin_action
from warmfm.errors import InvalidInput
from warmfm.schemas.records import validate_model
from warmfm.schemas.requests import (
    STRATEGY_BY_OPTION,
    Filter,
    RecommendationRequest,
    expand_distinct,
)

Options = dict[str, Any]

_PERCENT_OPTIONS = ("diversity", "explore")
_INTEGER_OPTIONS = ("n", "window_days")
_TEXT_OPTIONS = ("strategy", "rank_by", "vector")
_FREQUENCY_CAP_KEYS = ("impressions", "days")
_SCALAR_INPUTS = (
    *_TEXT_OPTIONS,
    *_INTEGER_OPTIONS,
    *_PERCENT_OPTIONS,
    *_FREQUENCY_CAP_KEYS,
    "include_seen",
)
_MAX_ROW_COUNT = limits.MAX_FILTER_CONDITIONS + 1  # the form ends with a blank row


class BoostRow(NamedTuple):
    condition: ConditionRow = ConditionRow()
    factor: str = "2"


class CapRow(NamedTuple):
    field: str = ""
    max_count: str = "2"


@dataclass
class OptionForm:
    """`base` holds the options that editing started from. An option whose inputs are unchanged,
    or that has no inputs, keeps its value from `base`. `prefix` starts every input's name.
    """

    base: Options = field(default_factory=dict)
    prefix: str = ""
    values: dict[str, str] = field(default_factory=lambda: dict.fromkeys(_SCALAR_INPUTS, ""))
    filter_rows: list[ConditionRow] = field(default_factory=list)
    boost_rows: list[BoostRow] = field(default_factory=list)
    cap_rows: list[CapRow] = field(default_factory=list)
    pin_rows: list[PinRow] = field(default_factory=list)

    @classmethod
    def from_options(cls, options: Options, prefix: str = "") -> Self:
        request = validate_request(options)
        caps = expand_distinct(request.distinct)
        form = cls(
            options,
            prefix,
            boost_rows=[
                BoostRow(ConditionRow.from_filter(boost.filter), f"{boost.factor:.15g}")
                for boost in request.boost or ()
            ],
            cap_rows=[CapRow(name, str(count)) for name, count in caps.items()],
            pin_rows=[
                PinRow(pin.item_id, str(pin.rank))
                for pin in sorted(request.pins or (), key=lambda pin: pin.rank)
            ],
        )
        form.add_filter(request.filter or {})
        form.values.update(_format_scalars(request))
        return form

    @classmethod
    def from_fields(cls, fields: Mapping[str, str], prefix: str = "") -> Self:
        """Read a submitted form, and apply the button that was pressed."""
        inputs = {
            name.removeprefix(prefix): value
            for name, value in fields.items()
            if name.startswith(prefix)
        }
        form = cls(
            parse_json_object(inputs.get("base", ""), "base"),
            prefix,
            {name: inputs.get(name, "").strip() for name in _SCALAR_INPUTS},
            [_parse_condition(row) for row in _group_rows(inputs, "filter")],
            [
                BoostRow(_parse_condition(row), row.get("factor", ""))
                for row in _group_rows(inputs, "boost")
            ],
            [
                CapRow(row.get("field", ""), row.get("count", ""))
                for row in _group_rows(inputs, "distinct")
            ],
            [
                PinRow.from_inputs(row.get("item", ""), row.get("rank", ""))
                for row in _group_rows(inputs, "pins")
            ],
        )
        validate_request(form.base)
        form._apply_action(inputs.get("action", ""))
        form.filter_rows = [row for row in form.filter_rows if not row.is_blank]
        form.boost_rows = [row for row in form.boost_rows if not row.condition.is_blank]
        form.cap_rows = [row for row in form.cap_rows if row.field]
        return form

    @property
    def base_json(self) -> str:
        return format_json(self.base)

    def add_filter(self, filter: Filter) -> None:
        self.filter_rows += map(ConditionRow.from_filter, split_conditions(filter))

    def get_uneditable_options(self) -> Options:
        """Return the options of `base` that no input shows."""
        editable_options = self.from_options(self.base)._parse_inputs()
        return {
            name: value
            for name, value in self.base.items()
            if name not in editable_options and value not in (None, {})
        }

    def build_options(self) -> Options:
        """Raise InvalidInput, with a message that starts with the option's name, for bad input."""
        options = apply_changes(
            self.base, self.from_options(self.base)._parse_inputs(), self._parse_inputs()
        )
        validate_request(options)
        return options

    def _apply_action(self, action: str) -> None:
        verb, _, argument = action.partition(":")
        rows_by_verb: dict[str, list[Any]] = {
            "remove_filter": self.filter_rows,
            "remove_boost": self.boost_rows,
            "remove_cap": self.cap_rows,
        }
        if (rows := rows_by_verb.get(verb)) is not None:
            rows[:] = [row for index, row in enumerate(rows) if str(index) != argument]
        elif verb == "remove_option":
            self.base.pop(argument, None)
        else:
            self.pin_rows = apply_pin_action(self.pin_rows, verb, argument)

    def _parse_inputs(self) -> Options:
        options = dict(self._parse_scalars())
        if self.filter_rows:
            filters = [row.build_filter("filter") for row in self.filter_rows]
            options["filter"] = join_conditions(split_conditions({"$and": filters}))
        if self.boost_rows:
            options["boost"] = [
                {
                    "filter": row.condition.build_filter("boost"),
                    "factor": _parse_number(row.factor, "boost.factor"),
                }
                for row in self.boost_rows
            ]
        if self.cap_rows:
            options["distinct"] = {
                row.field: _parse_count(row.max_count, f"distinct.{row.field}")
                for row in self.cap_rows
            }
            if len(options["distinct"]) < len(self.cap_rows):
                raise InvalidInput("distinct: a field can have only one cap")
            if len(self.cap_rows) > limits.MAX_DISTINCT_FIELDS:
                raise InvalidInput(f"distinct: more than {limits.MAX_DISTINCT_FIELDS} caps")
        if self.pin_rows:
            options["pins"] = [
                {"item_id": row.item_id, "rank": _parse_count(row.rank, "pins.rank")}
                for row in self.pin_rows
            ]
        return options

    def _parse_scalars(self) -> Iterator[tuple[str, Any]]:
        strategy = self.values["strategy"]
        for name, text in self.values.items():
            # The page hides the inputs of other strategies.
            if not text or STRATEGY_BY_OPTION.get(name, strategy) != strategy:
                continue
            if name in _TEXT_OPTIONS:
                yield name, text
            elif name in _INTEGER_OPTIONS:
                yield name, _parse_number(text, name)
            elif name in _PERCENT_OPTIONS:
                if not 0 <= (percent := _parse_number(text, name)) <= 100:
                    raise InvalidInput(f"{name}: expected a percentage from 0 to 100")
                yield name, round(percent / 100, 12)
            elif name == "include_seen":
                yield name, text == "true"
        if any(self.values[key] for key in _FREQUENCY_CAP_KEYS):
            frequency_cap = {
                key: _parse_number(self.values[key], f"frequency_cap.{key}")
                for key in _FREQUENCY_CAP_KEYS
            }
            yield "frequency_cap", frequency_cap


def apply_changes(options: Options, old: Options, new: Options) -> Options:
    """Return `options`, with each option that differs between `old` and `new` as in `new`."""
    changed_names = {name for name in old | new if old.get(name) != new.get(name)}
    return {
        name: new[name] if name in changed_names else options[name]
        for name in options | new
        if name in (new if name in changed_names else options)
    }


def validate_request(options: Options) -> RecommendationRequest:
    return validate_model(RecommendationRequest, options)


def _format_scalars(request: RecommendationRequest) -> Iterator[tuple[str, str]]:
    for name in request.model_fields_set:
        value = getattr(request, name)
        if name in _PERCENT_OPTIONS:
            yield name, f"{100 * value:.10g}"
        elif name == "include_seen" and isinstance(value, bool):
            yield name, format_json(value)
        elif name == "frequency_cap" and value:
            yield from ((key, str(getattr(value, key))) for key in _FREQUENCY_CAP_KEYS)
        elif name in (*_TEXT_OPTIONS, *_INTEGER_OPTIONS) and value is not None:
            yield name, str(value)


def _group_rows(inputs: Mapping[str, str], option: str) -> list[dict[str, str]]:
    """Return the inputs named `option.INDEX.KEY` as one dict for each INDEX, in page order."""
    pattern = re.compile(rf"{option}\.(\d+)\.(\w+)")
    rows: dict[str, dict[str, str]] = {}
    for name, value in inputs.items():
        if match := pattern.fullmatch(name):
            rows.setdefault(match[1], {})[match[2]] = value
    if len(rows) > _MAX_ROW_COUNT:
        raise InvalidInput(f"{option}: more than {limits.MAX_FILTER_CONDITIONS} rows")
    return list(rows.values())


def _parse_condition(row: Mapping[str, str]) -> ConditionRow:
    return ConditionRow(*(row.get(key, "") for key in ConditionRow._fields))


def _parse_count(text: str, json_path: str) -> int:
    number = parse_json_number(text)
    if not isinstance(number, int) or not 1 <= number <= limits.MAX_RESULT_COUNT:
        raise InvalidInput(
            f"{json_path}: expected a whole number from 1 to {limits.MAX_RESULT_COUNT:,}"
        )
    return number


def _parse_number(text: str, json_path: str) -> float:
    if (number := parse_json_number(text)) is None:
        raise InvalidInput(f"{json_path}: expected a number")
    return number
