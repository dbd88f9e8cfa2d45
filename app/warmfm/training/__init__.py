"""Model training: training data, validation, hyperparameter search and fitting. No I/O."""
