"""Candidate retrieval: the user query, filters, vector indexes and the item-kNN graph."""
