"""Snapshots: a dataset and its active model in a file that the processes of a machine share."""
