"""The trainer process: leader election, incremental updates and jobs."""
