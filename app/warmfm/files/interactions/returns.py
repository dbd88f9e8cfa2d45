"""Handles the rows of the table `parsed` whose quantity is not positive."""

from warmfm.files.staging_table import StagingTable

_EXCLUSION_REASON = "of purchases that a later row returns or cancels in full"


def move_returns(table: StagingTable) -> None:
    """Move the rows whose quantity is not positive from `parsed` to the table `returns`."""
    table.session.execute_sql("CREATE TABLE returns AS FROM parsed WHERE quantity <= 0")
    if row_count := table.session.fetch_value("DELETE FROM parsed WHERE quantity <= 0"):
        table.notes.append(
            f"Left out {row_count:,} returns and cancellations, whose quantity is not positive."
        )


def exclude_returned_purchases(table: StagingTable) -> None:
    """Move to `excluded` each purchase whose whole quantity the pair's next row returns.

    Call this after the lines of each order are merged. Rows that are already excluded take part
    in the matching, so that their returns do not cancel an earlier order.
    """
    is_dated_purchase = "type = 'purchase' AND timestamp IS NOT NULL"
    if not table.session.fetch_value(f"SELECT count(*) FROM returns WHERE {is_dated_purchase}"):
        return
    table.session.execute_sql(f"""
        CREATE TABLE returned_lines AS
        SELECT line FROM (
            SELECT line, user_id, item_id, timestamp, coalesce(quantity, 1) AS units
            FROM (FROM parsed UNION ALL BY NAME FROM excluded UNION ALL BY NAME FROM returns)
            WHERE {is_dated_purchase}
        ) SEMI JOIN returns USING (user_id, item_id)
        WHERE units <> 0
        QUALIFY units > 0 AND -units = lead(units) OVER (
            PARTITION BY user_id, item_id ORDER BY timestamp, units < 0, line);
        INSERT INTO excluded SELECT * REPLACE ('{_EXCLUSION_REASON}' AS exclusion)
        FROM parsed SEMI JOIN returned_lines USING (line);
        DELETE FROM parsed WHERE line IN (FROM returned_lines)""")
