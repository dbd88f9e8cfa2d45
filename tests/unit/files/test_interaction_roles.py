"""Ratings, labels, statuses, times and guests in files of interactions."""

import pytest
from warmfm.errors import InvalidInput


def test_reviews_are_dated_ratings(parse_content):
    [row] = parse_content(
        '{"overall": 1.0, "reviewerID": "R1", "asin": "B1", "reviewTime": "09 4, 2015", '
        '"unixReviewTime": 1441324800, "verified": true, "vote": "3", "reviewerName": "A"}\n'
    ).rows
    assert (row["type"], row["value"], row["timestamp"]) == ("rating", 1, "2015-09-04T00:00:00Z")


@pytest.mark.parametrize("name", ["score", "review/score", "Review Rating", "my_rating", "grade"])
def test_a_rating_is_found_under_other_names(parse_content, name):
    result = parse_content(f"user,item,{name},added\nu,a,1,2024-01-31\nu,b,5,2024-02-01\n")
    assert (result.get_column("type"), result.get_column("value")) == (["rating"] * 2, [1, 5])
    assert result.get_column("timestamp")[0] == "2024-01-31T00:00:00Z"


@pytest.mark.parametrize("name", ["label", "clicked", "is_recommended", "score"])
def test_zero_label_drops_row_and_negative_label_is_dislike(parse_content, name):
    result = parse_content(f"user,item,{name}\nu,a,1\nu,b,0\nu,c,false\nu,d,-1\n")
    assert (result.get_column("item_id"), result.get_column("type")) == (
        ["a", "d"],
        ["view", "dislike"],
    )
    assert "Left out 2 rows" in result.notes


@pytest.mark.parametrize(
    ("name", "valid", "failed"),
    [
        ("status", "wc-completed", "wc-cancelled"),
        ("Payment Status", "partially refunded", "Refunded"),
        ("etat", "delivered", "canceled"),
        ("is_returned", "0", "1"),
        ("cancelled_at", "", "2024-01-31"),
    ],
)
def test_cancelled_orders_are_dropped(parse_content, name, valid, failed):
    result = parse_content(f"order_id,user,item,{name}\n1,u,a,{valid}\n2,u,b,{failed}\n")
    assert result.get_column("item_id") == ["a"]


def test_an_unknown_status_stops_the_import_until_the_column_has_a_role(parse_content):
    text = "order_id,user,item,status\n1,u,a,engraving\n2,u,b,cancelled\n"
    with pytest.raises(InvalidInput, match="line 2: status: 'engraving' is not a known"):
        parse_content(text)
    assert parse_content(text, roles={"status": "status"}).get_column("item_id") == ["a"]
    assert parse_content(text, roles={"status": "ignore"}).get_column("item_id") == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("label", "1", "4"), ("Bewertung", "1", "4.5"), ("feedback", "x", "y")],
)
def test_a_column_that_may_hold_feedback_stops_the_import(parse_content, name, low, high):
    text = f"user,item,{name}\nu,a,{low}\nu,b,{high}\n"
    with pytest.raises(InvalidInput, match=f"'{name}' may hold a rating"):
        parse_content(text)
    assert parse_content(text, roles={name: "ignore"}).get_column("type") == ["view", "view"]


def test_unrelated_columns_do_not_stop_the_import(parse_content):
    header = "user,item,position,play_count,avg_rating,release_date,marital_status\n"
    result = parse_content(
        header + "u,a,1,2,4.5,2001-01-01,single\nu,b,2,3,3.5,2002-01-01,single\n"
    )
    assert result.rows == [{"user_id": "u", "item_id": id, "type": "view"} for id in "ab"]


def test_each_guest_order_gets_a_distinct_user_id(parse_content):
    customers = ["", "0", "guest", "NULL", "Anonymous", "7"]
    lines = [f"{order},{user},{item}\n" for order, user in enumerate(customers) for item in "ab"]
    user_ids = parse_content("order_id,customer_id,sku\n" + "".join(lines)).get_column("user_id")
    assert user_ids[::2] == user_ids[1::2] == [*(f"guest-{order}" for order in range(5)), "7"]


def test_guests_without_an_order_are_grouped_by_session(parse_content):
    text = "user_id,session_id,item\n,s1,a\nguest,s1,b\n,s2,a\n0,,a\n0,,a\nu,s3,a\n"
    first, second, *others = parse_content(text).get_column("user_id")
    assert first == second
    assert len({first, *others}) == 5


def test_user_zero_is_real_unless_it_is_an_outlier(parse_content):
    text = "user,item\n0,a\n0,b\n1,a\n"
    assert parse_content(text).get_column("user_id") == ["0", "0", "1"]
    assert len(set(parse_content(text + "0,c\n" * 30).get_column("user_id"))) == 33


def test_secret_attributes_are_removed(parse_content):
    attributes = '{"page": "home", "auth": {"accessToken": "t"}, "password": "p"}'
    result = parse_content(
        f'{{"user_id": "u", "item_id": "a", "api_key": "k", "attributes": {attributes}}}'
    )
    assert result.get_column("attributes") == [{"page": "home", "auth": {}}]


@pytest.mark.parametrize("name", ["rating_level", "stars_this_week", "engagement_score"])
def test_a_qualified_rating_column_is_not_silently_ignored(parse_content, name):
    with pytest.raises(InvalidInput, match=f"'{name}' may hold a rating"):
        parse_content(f"user,item,{name}\nu,a,1\nu,b,5\n")


def test_a_nested_rating_is_not_silently_ignored(parse_content):
    text = '{"user": "u", "item": "a", "review": {"text": "%s", "rating": 1}}\n' % ("x" * 200)
    with pytest.raises(InvalidInput, match="'review' has the key 'rating'"):
        parse_content(text)
    assert parse_content(text, roles={"review": "ignore"}).get_column("type") == ["view"]
    text = '{"user": "u", "item": "a", "details": {"avg_rating": 4.5, "color": "red"}}\n'
    assert parse_content(text).get_column("type") == ["view"]


@pytest.mark.parametrize(
    ("totals", "expected"),
    [((50, 50, 9), [10, 20, 9]), ((50, "", 9), [10, 20, 9]), ((10, 40, 9), [10, 20, 9])],
    ids=["repeated order total", "order total on first line", "line total"],
)
def test_an_order_total_is_not_the_value_of_a_line(parse_content, totals, expected):
    text = "order_id,user,sku,qty,price,total\n1,u,a,1,10,{}\n1,u,b,2,20,{}\n2,v,a,1,9,{}\n"
    assert parse_content(text.format(*totals)).get_column("value") == expected


def test_a_note_counts_the_ratings_that_are_likes(parse_content):
    result = parse_content("user,item,rating\nu,a,4\nu,b,3.5\nu,c,5\n")
    assert "2 of 3 ratings are at least 4 of 5" in result.notes
    assert "ratings" not in parse_content("user,item\nu,a\n").notes
