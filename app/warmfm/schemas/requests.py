"""The request schemas of the read endpoints."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Discriminator, Field, StrictBool, Tag

from warmfm import limits
from warmfm.errors import InvalidInput
from warmfm.schemas.records import Features, Id
from warmfm.schemas.strategies import RankBy, StrategyName

ResultCount = Annotated[int, Field(ge=1, le=limits.MAX_RESULT_COUNT)]
IdList = Annotated[list[Id], Field(max_length=limits.MAX_CANDIDATE_IDS, fail_fast=True)]
UnitFraction = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, Field(min_length=1, max_length=limits.MAX_NAME_CHARACTERS)]
Filter = dict[str, Any]
DistinctCaps = Annotated[dict[Name, ResultCount], Field(max_length=limits.MAX_DISTINCT_FIELDS)]
# Without a discriminator, an invalid cap would be reported as "should be a valid string".
Distinct = Annotated[
    Annotated[Name, Tag("field")] | Annotated[DistinctCaps, Tag("caps")],
    Discriminator(lambda value: "caps" if isinstance(value, dict) else "field"),
]

REQUIRED_INPUT_BY_STRATEGY: dict[StrategyName, str] = {
    "similar": "item_ids",
    "bought_together": "item_ids",
    "buy_again": "user_id",
    "recently_viewed": "user_id",
    "search": "query",
}
# The options that only one strategy takes. All others work with every strategy.
STRATEGY_BY_OPTION: dict[str, StrategyName] = {
    "vector": "similar",
    "rank_by": "popular",
    "window_days": "popular",
    "query": "search",
}


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


def expand_distinct(distinct: str | Mapping[str, int] | None) -> Mapping[str, int]:
    """Return the option `distinct` as a cap for each field."""
    return {distinct: 1} if isinstance(distinct, str) else distinct or {}


class Boost(StrictModel):
    filter: Filter
    factor: float = Field(ge=1e-9, le=1e9, description="Multiplies the items' odds.")


class Pin(StrictModel):
    item_id: Id
    rank: ResultCount = Field(description="Counted from 1.")


def _reject_duplicate_pins(pins: list[Pin]) -> list[Pin]:
    for field in "rank", "item_id":
        for value, count in Counter(getattr(pin, field) for pin in pins).most_common(1):
            if count > 1:
                raise ValueError(f"{count} pins have the {field} {value!r}")
    return pins


PinList = Annotated[
    list[Pin], Field(max_length=limits.MAX_PINS), AfterValidator(_reject_duplicate_pins)
]


class FrequencyCap(StrictModel):
    impressions: int = Field(ge=1, le=limits.MAX_CAP_IMPRESSIONS)
    days: int = Field(ge=1, le=limits.MAX_CAP_DAYS)


class ItemListRequest(StrictModel):
    """The options of every call that lists items."""

    n: ResultCount = 10
    filter: Filter | None = Field(None, description='Such as `{"price": {"$lt": 50}}`.')
    exclude: IdList | None = None
    distinct: Distinct | None = Field(
        None,
        description="At most one item for each value of a field, or by field the most items for "
        'each value, such as `{"brand": 2}`.',
    )
    details: bool = Field(False, description="Add each item's record.")
    after: int | None = Field(None, ge=0, description="Wait for the write with this position.")

    def extend(self, **options: Any) -> RecommendationRequest:
        """Return a request with this one's list options and `options`, which are not validated."""
        list_options = {name: getattr(self, name) for name in ItemListRequest.model_fields}
        return _DEFAULT_REQUEST.model_copy(update=list_options | options)


class RecommendationRequest(ItemListRequest):
    strategy: StrategyName = "personal"
    scenario: Name | None = Field(None, description="The name of stored options.")
    user_id: Id | None = None
    item_ids: (
        Annotated[list[Id], Field(max_length=limits.MAX_CONTEXT_IDS, fail_fast=True)] | None
    ) = Field(None, description="The page's item or the basket. They are not returned.")
    query: str | None = Field(
        None, max_length=limits.MAX_QUERY_CHARACTERS, description="For `search`: the text."
    )
    vector: Name | None = Field(
        None, description="For `similar`: compare the items' vectors of this name alone."
    )
    rank_by: RankBy | None = Field(None, description="For `popular`: `users` by default.")
    window_days: int | None = Field(
        None, ge=1, le=limits.MAX_WINDOW_DAYS, description="For `popular`: 7 by default."
    )
    history: (
        Annotated[list[Id], Field(max_length=limits.MAX_HISTORY_IDS, fail_fast=True)] | None
    ) = Field(None, description="Item ids, oldest first. They follow any stored history.")
    features: Features | None = Field(None, description="Of someone known only by them.")
    boost: Annotated[list[Boost], Field(max_length=limits.MAX_BOOSTS)] | None = None
    candidates: IdList | None = Field(None, description="Rank only these items.")
    pins: PinList | None = Field(None, description="Items at fixed ranks, if they are eligible.")
    fields: Annotated[list[Name], Field(max_length=limits.MAX_SELECTED_FIELDS)] | None = Field(
        None, description="Turns `details` on, and limits it to these fields of each item."
    )
    frequency_cap: FrequencyCap | None = Field(
        None, description="Leave out what the user was shown that often without a click."
    )
    include_seen: StrictBool | Annotated[list[Name], Field(max_length=100)] | None = Field(
        None,
        description="True hides no seen item, and false hides all. A list names the types of "
        "interaction that should not hide their item. By default each type's `hides` decides.",
    )
    diversity: UnitFraction = 0
    explore: UnitFraction = Field(0, description="The share of the list that goes to new items.")
    signals: dict[Name, Annotated[float, Field(ge=-1e6, le=1e6)]] | None = Field(
        None, min_length=1, description="Weights in place of the learned blend."
    )
    cursor: str | None = Field(
        None, max_length=8 * limits.MAX_RESULT_COUNT, description="The page before's `next`."
    )
    explain: bool = Field(False, description="Add `because` to each item.")

    @property
    def includes_details(self) -> bool:
        """`fields` implies `details`, unless that is set to false."""
        return self.details or (self.fields is not None and "details" not in self.model_fields_set)

    # These are no validators, because a scenario and a request are each only a part of the options.

    def check_strategy_input(self) -> None:
        """Raise InvalidInput if the input that `strategy` needs is missing or empty."""
        name = REQUIRED_INPUT_BY_STRATEGY.get(self.strategy)
        if name and not getattr(self, name):
            raise InvalidInput(f"{name}: required by the strategy {self.strategy}")

    def check_strategy_options(self) -> None:
        """Raise InvalidInput if an option belongs to another strategy."""
        for name, strategy in STRATEGY_BY_OPTION.items():
            if strategy != self.strategy and getattr(self, name) is not None:
                raise InvalidInput(
                    f"{name}: an option of the strategy {strategy}, but strategy is {self.strategy}"
                )


_DEFAULT_REQUEST = RecommendationRequest.model_validate({})
