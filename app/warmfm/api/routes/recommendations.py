"""The read endpoints. They are served from the replica, and never query Postgres."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field, Json, TypeAdapter

from warmfm import limits
from warmfm.api import auth, serialization
from warmfm.api.browser import recommendations as browser
from warmfm.api.browser.tokens import TOKEN_CLAIMS_KEY
from warmfm.api.direct_route import DirectRoute
from warmfm.api.request_options import authorize_options
from warmfm.errors import InvalidInput
from warmfm.features.metadata import ITEMS, USERS
from warmfm.recommender.pipeline import Recommender
from warmfm.schemas import responses
from warmfm.schemas.records import Id, validate_model
from warmfm.schemas.requests import (
    Filter,
    ItemListRequest,
    Name,
    RecommendationRequest,
    ResultCount,
)
from warmfm.schemas.scenarios import apply_options
from warmfm.serving.replica_state import ReplicaState
from warmfm.serving.request_features import drop_private_features

router = APIRouter(prefix="/v1", tags=["Reading"], route_class=DirectRoute)
_REQUIRE_READ_SCOPE = [Depends(auth.require_scope("read"))]
_REQUEST_ADAPTER = TypeAdapter(RecommendationRequest)
_EXAMPLE_REQUEST = {"user_id": "u1", "n": 5, "filter": {"price": {"$lt": 50}}, "details": True}
_QUERY_PARAMETER_NAMES = (
    "strategy",
    "scenario",
    "user_id",
    "item_ids",
    "query",
    "vector",
    "rank_by",
    "window_days",
    "n",
    "filter",
    "distinct",
    "include_seen",
    "diversity",
    "explore",
    "cursor",
    "after",
    "details",
    "explain",
)
_FeatureName = Annotated[
    str, Field(max_length=limits.MAX_NAME_CHARACTERS + limits.MAX_VALUE_CHARACTERS + 1)
]


class _BaseQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    n: ResultCount = 10
    after: int | None = Field(None, ge=0)


class _ItemListQuery(ItemListRequest):
    filter: Json[Filter] | None = Field(
        None, description='A filter as JSON text, such as `{"price": {"$lt": 50}}`.'
    )
    distinct: Name | None = Field(None, description="At most one item for each value of a field.")


class _RecommendQuery(_ItemListQuery, RecommendationRequest):
    include_seen: bool | None = None


class _SimilarItemsQuery(_ItemListQuery):
    item_id: Id
    user_id: Id | None = Field(None, description="Leave out what this user has seen.")


class _FeatureItemsQuery(_ItemListQuery):
    feature: _FeatureName


class _SimilarUsersQuery(_BaseQuery):
    user_id: Id


class _FieldQuery(_BaseQuery):
    field: Name | None = None


class _SimilarFeaturesQuery(_FieldQuery):
    feature: _FeatureName
    of: Literal["item", "user"] = Field("item", description="`user` needs scope `write`.")


class _FeatureSuggestionsQuery(_FieldQuery):
    item_id: Id


class _UserFeaturesQuery(_FieldQuery):
    user_id: Id


def _document_query_parameters() -> dict[str, Any]:
    schemas = _RecommendQuery.model_json_schema()["properties"]
    return {
        "parameters": [
            {"name": name, "in": "query", "schema": schemas[name]}
            for name in _QUERY_PARAMETER_NAMES
        ]
    }


@router.post(
    "/recommendations",
    name="recommendations",
    response_model=responses.Recommendations,
    openapi_extra=serialization.document_request_body(_REQUEST_ADAPTER, _EXAMPLE_REQUEST),
)
async def post_recommendations(request: Request) -> Response:
    """A list for a user, a visitor or anyone. `basis` says which it turned out to be."""
    await auth.authorize_request(request, "read")
    auth.parse_query_parameters(request, allowed=())
    return await _serve_recommendations(
        request, await serialization.parse_body(request, _REQUEST_ADAPTER)
    )


@router.get(
    "/recommendations",
    name="get_recommendations",
    response_model=responses.Recommendations,
    openapi_extra=_document_query_parameters(),
)
async def get_recommendations(request: Request) -> Response:
    """The same, with the options that fit into a URL. Repeat `item_ids` for several items."""
    await auth.authorize_request(request, "read")
    parameters: dict[str, Any] = auth.parse_query_parameters(
        request, _QUERY_PARAMETER_NAMES, repeatable=("item_ids",)
    )
    if "item_ids" in parameters:
        parameters["item_ids"] = request.query_params.getlist("item_ids")
    return await _serve_recommendations(request, validate_model(_RecommendQuery, parameters))


@router.get(
    "/similar/items",
    name="similar_items",
    dependencies=_REQUIRE_READ_SCOPE,
    response_model=responses.Items,
)
async def list_similar_items(
    request: Request, query: Annotated[_SimilarItemsQuery, Query()]
) -> Response:
    """By embedding, co-occurrence and content."""
    recommender = await _get_recommender(request, query.after)
    items = recommender.find_similar_items(query.item_id, query, query.user_id)
    return serialization.create_json_response({"items": items})


@router.get(
    "/similar/users",
    name="similar_users",
    dependencies=[Depends(auth.require_scope("write"))],
    response_model=responses.Users,
)
async def list_similar_users(
    request: Request, query: Annotated[_SimilarUsersQuery, Query()]
) -> Response:
    """By the cosine of their embeddings."""
    recommender = await _get_recommender(request, query.after)
    users = recommender.find_similar_users(query.user_id, query.n)
    return serialization.create_json_response({"users": users})


@router.get(
    "/similar/features",
    name="similar_features",
    dependencies=_REQUIRE_READ_SCOPE,
    response_model=responses.Features,
)
async def list_similar_features(
    request: Request, query: Annotated[_SimilarFeaturesQuery, Query()]
) -> Response:
    """By the cosine of their embeddings, marked down for rare features."""
    if query.of == "user":  # before the lookup, whose 404 would reveal which features exist
        await auth.authorize_request(request, "write")
    recommender = await _get_recommender(request, query.after)
    entity_type = USERS if query.of == "user" else ITEMS
    features = recommender.find_similar_features(entity_type, query.feature, query.field, query.n)
    return serialization.create_json_response({"features": features})


@router.get(
    "/features/items",
    name="feature_items",
    dependencies=_REQUIRE_READ_SCOPE,
    response_model=responses.Items,
)
async def list_feature_items(
    request: Request, query: Annotated[_FeatureItemsQuery, Query()]
) -> Response:
    """Items by their closeness to a feature, whether or not they have it."""
    recommender = await _get_recommender(request, query.after)
    token = recommender.find_feature_token(ITEMS, query.feature)
    items = recommender.find_items_for_feature(token, query)
    return serialization.create_json_response({"items": items})


@router.get(
    "/features/suggestions",
    name="feature_suggestions",
    dependencies=_REQUIRE_READ_SCOPE,
    response_model=responses.Features,
)
async def list_feature_suggestions(
    request: Request, query: Annotated[_FeatureSuggestionsQuery, Query()]
) -> Response:
    """Features that an item lacks and the items like it have."""
    recommender = await _get_recommender(request, query.after)
    features = recommender.suggest_item_features(query.item_id, query.field, query.n)
    return serialization.create_json_response({"features": features})


@router.get(
    "/features/recommendations",
    name="feature_recommendations",
    dependencies=_REQUIRE_READ_SCOPE,
    response_model=responses.Features,
)
async def list_feature_recommendations(
    request: Request, query: Annotated[_UserFeaturesQuery, Query()]
) -> Response:
    """A user's top genres or brands: the rows of a home page."""
    recommender = await _get_recommender(request, query.after)
    features = recommender.recommend_user_features(query.user_id, query.field, query.n)
    return serialization.create_json_response({"features": features})


async def _serve_recommendations(request: Request, own_options: RecommendationRequest) -> Response:
    if claims := request.scope.get(TOKEN_CLAIMS_KEY):
        browser.authorize_request(claims, own_options)
        with browser.redact_errors(own_options.scenario):
            response = await _recommend_items(request, own_options)
        browser.redact_scores(response["items"])
    else:
        response = await _recommend_items(request, own_options)
    return serialization.create_json_response(response)


async def _recommend_items(request: Request, own_options: RecommendationRequest) -> dict[str, Any]:
    scenario = variant = None
    if own_options.scenario is not None:
        scenario = await request.app.state.scenario_cache.get_scenario(own_options.scenario)
    elif own_options.frequency_cap:
        raise InvalidInput("frequency_cap: needs a scenario, since only its lists are logged")
    replica_state = await _get_replica_state(request, own_options.after)
    options = own_options
    authorized_at = None
    if scenario:
        if scenario.experiment:
            variant = scenario.experiment.get_variant(
                options.user_id, replica_state.variant_overrides
            )
        options = apply_options((variant or scenario).options, own_options)
        if claims := request.scope.get(TOKEN_CLAIMS_KEY):
            authorized_at = claims.issued_at
            browser.restrict_options((variant or scenario).options, options)
            request.app.state.token_quotas.consume_impressions(options.user_id, options.n)
    authorize_options(request.scope[auth.GRANTED_SCOPE_KEY], own_options, options)
    if options.features and not auth.is_scope_sufficient(
        request.scope[auth.GRANTED_SCOPE_KEY], "write"
    ):
        options.features = drop_private_features(replica_state.dataset.users, options.features)
    recommender = replica_state.recommender
    if scenario is None:
        response = recommender.recommend_items(options)
    elif variant is None:
        response = request.app.state.impressions.recommend_items(
            recommender, options, scenario.name, authorized_at=authorized_at
        )
    else:
        response = request.app.state.impressions.recommend_items(
            recommender, options, scenario.name, variant.experiment_id, variant.name, authorized_at
        )
        response["variant"] = variant.name
        if options.user_id is not None:
            request.app.state.exposure_buffer.record_exposure(
                variant.experiment_id, options.user_id, variant.variant_index, authorized_at
            )
    response["model"] = replica_state.model.id if replica_state.model else 0
    return response


async def _get_replica_state(request: Request, after: int | None) -> ReplicaState:
    replica_state: ReplicaState = await request.app.state.replica.get_state(after)
    return replica_state


async def _get_recommender(request: Request, after: int | None) -> Recommender:
    return (await _get_replica_state(request, after)).recommender
