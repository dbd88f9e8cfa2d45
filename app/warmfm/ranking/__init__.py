"""The ranking model, which scores candidates from their signals, and its training."""
