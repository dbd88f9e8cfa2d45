"""Formats an evaluation report as text tables. This module imports no Numba."""

from typing import Any

TextTable = tuple[str, list[str], list[list[str]]]  # a title, a header and rows

_SPLIT_TITLES = {
    "random": "A random fifth of the pairs held out",
    "cold-item": "A fifth of the items held out, and ranked among themselves",
    "cold-user": "A fifth of the users held out",
    "time": "The last tenth held out, with the model frozen",
    "replay": "The last tenth replayed in order, with the model learning",
    "next-item": "Each user's last item held out",
    "next-order": "Each returning user's first order in the last tenth, repeats included",
}


def format_report(report: dict[str, Any]) -> list[TextTable]:
    split_tables = [
        _format_split(name, split, report["k"]) for name, split in report["splits"].items()
    ]
    skipped = [[name, reason] for name, reason in report["skipped"].items()]
    return [*split_tables, ("Skipped", ["split", "reason"], skipped)] if skipped else split_tables


def _format_split(name: str, split: dict[str, Any], k: int) -> TextTable:
    metrics = "precision", "recall", "ndcg", "reciprocal_rank", "auc"
    rows = [
        [
            method,
            *(_format_interval(values[metric]) for metric in metrics),
            f"{values['coverage']:.0%}",
        ]
        for method, values in split["methods"].items()
    ]
    header = ["", f"precision@{k}", f"recall@{k}", f"NDCG@{k}", "recip. rank", "AUC", "coverage"]
    return f"{name}: {_SPLIT_TITLES[name]} ({split['lists']:,} lists, 95% intervals)", header, rows


def _format_interval(value: dict[str, float]) -> str:
    return f"{value['mean']:.3f} ±{(value['high'] - value['low']) / 2:.3f}"
