"""Re-ranking of scored items: diversity, distinct field values and exploration."""
