"""The recommendation pipeline and the similarity queries built on it. No I/O."""
