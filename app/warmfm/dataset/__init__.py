"""The in-memory dataset: users, items and interactions, independent of any model. No I/O."""
