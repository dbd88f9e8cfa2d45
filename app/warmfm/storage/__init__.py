"""All SQL: the schema, the event log, records, models and jobs."""
