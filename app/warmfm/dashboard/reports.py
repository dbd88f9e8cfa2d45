"""The page of each scenario's funnel and revenue over time."""

from datetime import UTC, date, datetime, timedelta
from typing import Literal

from fastapi import Request, Response

from warmfm.api import dependencies
from warmfm.dashboard import charts
from warmfm.dashboard.auth import MerchandiseRoute, create_page_router
from warmfm.dashboard.rendering import render_page
from warmfm.schemas.records import validate_model
from warmfm.schemas.reports import ReportQuery
from warmfm.schemas.responses import ScenarioReport
from warmfm.storage import reports

router = create_page_router(MerchandiseRoute)

_Total = Literal["revenue", "purchases", "clicks", "impressions"]

_CHARTED_TOTALS: tuple[_Total, ...] = ("revenue", "purchases", "clicks", "impressions")
_DEFAULT_DAY_COUNT = 30
_PRESET_DAY_COUNTS = (7, 30, 90)


@router.get("/dashboard/reports")
async def show_reports(request: Request) -> Response:
    today = datetime.now(UTC).date()
    preset_starts = {count: today - timedelta(count - 1) for count in _PRESET_DAY_COUNTS}
    defaults = {"from": preset_starts[_DEFAULT_DAY_COUNT].isoformat(), "to": today.isoformat()}
    parameters = defaults | {name: text for name, text in request.query_params.items() if text}
    query = validate_model(ReportQuery, parameters)
    assert query.start and query.end
    await dependencies.run_query(request, reports.check_scenario_known, query.scenario)
    report = await dependencies.run_query(
        request, reports.read_report, None, query.start, query.end
    )
    selected = [entry for entry in report["scenarios"] if query.scenario in (None, entry["name"])]
    first_day, last_day = query.start.date(), (query.end - timedelta.resolution).date()
    days = _list_chart_days(selected, first_day, min(last_day, today))
    return render_page(
        "reports",
        scenarios=report["scenarios"],
        selected=selected,
        scenario=query.scenario,
        period={"from": first_day.isoformat(), "to": last_day.isoformat()},
        presets={
            count: {"from": start.isoformat(), "to": today.isoformat()}
            for count, start in preset_starts.items()
        },
        daily_charts={
            total: _build_daily_chart(selected, total, days) for total in _CHARTED_TOTALS if days
        },
    )


def _list_chart_days(selected: list[ScenarioReport], first_day: date, last_day: date) -> list[date]:
    """Return no days without data. A long period starts at its first day with data instead."""
    served_days = [date.fromisoformat(day["date"]) for entry in selected for day in entry["days"]]
    if not served_days:
        return []
    if (last_day - first_day).days > max(_PRESET_DAY_COUNTS):
        first_day = min(served_days)
    return [first_day + timedelta(offset) for offset in range((last_day - first_day).days + 1)]


def _build_daily_chart(
    selected: list[ScenarioReport], total: _Total, days: list[date]
) -> charts.Chart:
    values: dict[str, float] = {day.isoformat(): 0 for day in days}
    for entry in selected:
        for day_report in entry["days"]:
            if day_report["date"] in values:
                values[day_report["date"]] += day_report[total]
    return charts.build_daily_chart(days, list(values.values()))
