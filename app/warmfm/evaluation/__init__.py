"""Offline evaluation: ranking metrics of the model and of baselines, and the report."""
