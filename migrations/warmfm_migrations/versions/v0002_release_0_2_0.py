"""Runs the steps in `warmfm_migrations.format_0002`, in one transaction."""

from alembic import op

from warmfm_migrations.format_0002 import experiments, impressions, operation_state, scenarios

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    conn = op.get_bind()
    operation_state.upgrade(conn)
    scenarios.upgrade(conn)
    impressions.upgrade(conn)
    experiments.upgrade(conn)
    # Without statistics, the planner takes half of the rows for tombstones until autovacuum runs.
    conn.exec_driver_sql("ANALYZE interactions, items")
