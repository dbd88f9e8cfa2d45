"""Checks options against the catalog and the model without ranking, for storing them."""

from warmfm.dataset.dataset import Dataset
from warmfm.ranking.model import build_model_from_signal_weights
from warmfm.reranking.distinct import resolve_caps
from warmfm.retrieval.constraints import evaluate_request_filters
from warmfm.retrieval.fields import check_record_fields
from warmfm.schemas.requests import RecommendationRequest
from warmfm.strategies.similar import check_vector_name

_PLACEHOLDER_CONTEXT = {"item_ids": [""]}  # no item has this id, so each `$item` has no value


def check_option_references(dataset: Dataset, options: RecommendationRequest) -> None:
    """Raise InvalidInput for an unknown name or an invalid filter in `options`.

    Item ids are not checked, because an item can be pinned before it is written.
    """
    catalog = dataset.items
    options.check_strategy_options()
    list(evaluate_request_filters(catalog, options.model_copy(update=_PLACEHOLDER_CONTEXT)))
    resolve_caps(catalog, options.distinct)
    check_record_fields(catalog, options.fields or (), "fields")
    dataset.interaction_types.get_seen_type_mask(options.include_seen, [])
    if options.signals:
        build_model_from_signal_weights(options.signals)
    if options.vector:
        check_vector_name(catalog, options.vector)
