"""One model's encoding of a dataset: parameter rows, feature weights and popularity."""
