"""The form that starts an experiment."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from warmfm import limits
from warmfm.api import dependencies, experiment_operations, scenario_operations
from warmfm.dashboard.auth import MerchandiseRoute, create_page_router, parse_form
from warmfm.dashboard.dependencies import get_replica
from warmfm.dashboard.form_choices import get_form_choices
from warmfm.dashboard.option_descriptions import describe_error
from warmfm.dashboard.option_form import OptionForm
from warmfm.dashboard.rendering import build_item_card, build_url, render_page
from warmfm.errors import Conflict, InvalidInput, NotFound
from warmfm.experiments.formatting import METRIC_LABELS
from warmfm.schemas.experiments import ExperimentDefinition
from warmfm.schemas.records import validate_model
from warmfm.storage import scenarios

router = create_page_router(MerchandiseRoute)

_VARIANT_NAMES = ["control", *(chr(ord("b") + index) for index in range(limits.MAX_VARIANTS - 1))]


@dataclass
class _VariantForm:
    name: str
    weight: str
    options: OptionForm


@router.get("/dashboard/experiments/new")
async def show_form(request: Request, scenario: str = "") -> Response:
    return await _render_form(request, {"scenario": scenario}, _parse_variants({}))


@router.post("/dashboard/experiments/new")
async def submit_form(request: Request) -> Response:
    """Every button but the one that starts the experiment only edits the form."""
    fields = await parse_form(request)
    variants = _parse_variants(fields)
    if fields.get("action") != "start":
        return await _render_form(request, fields, variants)
    name = fields.get("name", "").strip()
    try:
        scenario_operations.check_name(name)
        definition = await _build_definition(request, fields, variants)
        await experiment_operations.start_experiment(request, name, definition)
    except (InvalidInput, Conflict, NotFound) as error:
        return await _render_form(request, fields, variants, str(error))
    return RedirectResponse(build_url("experiment", name=name), 303)


def _parse_variants(fields: Mapping[str, str]) -> list[_VariantForm]:
    """Read the variants of a submitted form, and apply its button that adds or removes one."""
    action = fields.get("action", "")
    keys = [
        key
        for index, key in enumerate(_VARIANT_NAMES)
        if index < 2 or (f"{key}.is_shown" in fields and action != f"remove_variant:{key}.")
    ]
    if action == "add_variant":
        keys += [key for key in _VARIANT_NAMES if key not in keys][:1]
    return [
        _VariantForm(
            fields.get(f"{key}.name", key).strip(),
            fields.get(f"{key}.weight", "1"),
            OptionForm.from_fields(fields, f"{key}."),
        )
        for key in sorted(keys, key=_VARIANT_NAMES.index)
    ]


async def _build_definition(
    request: Request, fields: Mapping[str, str], variants: list[_VariantForm]
) -> ExperimentDefinition:
    scenario = fields.get("scenario", "")
    scenario_operations.check_name(scenario)
    documents: dict[str, Any] = {}
    for variant in variants:
        if variant.name in documents:
            raise InvalidInput(f"two variants have the name {variant.name!r}")
        try:
            scenario_operations.check_name(variant.name)
            options = variant.options.build_options()
            await experiment_operations.check_variant_options(request, scenario, options)
        except InvalidInput as error:
            message = describe_error(str(error)).message
            raise InvalidInput(f"variant {variant.name!r}: {message}") from None
        documents[variant.name] = {"weight": variant.weight, "options": options}
    settings = {
        name: fields[name] for name in ("scenario", "metric", "minimum_lift") if name in fields
    }
    return validate_model(ExperimentDefinition, {**settings, "variants": documents})


async def _render_form(
    request: Request,
    fields: Mapping[str, str],
    variants: list[_VariantForm],
    error: str | None = None,
) -> Response:
    stored_scenarios = await dependencies.run_query(request, scenarios.list_scenarios)
    choices = await get_form_choices(await get_replica(request).get_state())
    items = (await get_replica(request).get_state()).dataset.items
    return render_page(
        "experiment_form",
        status_code=422 if error else 200,
        fields=fields,
        variants=variants,
        can_add_variant=len(variants) < limits.MAX_VARIANTS,
        scenario_names=[scenario.name for scenario in stored_scenarios],
        metric_labels=METRIC_LABELS,
        choices=choices,
        build_card=partial(build_item_card, items),
        error=error,
    )
