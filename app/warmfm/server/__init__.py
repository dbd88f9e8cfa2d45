"""`warmfm serve`: supervises the API workers, the trainer and the embedded Postgres."""
