import pytest

from tests.files import make_content_parser


@pytest.fixture
def parse_content(tmp_path):
    return make_content_parser(tmp_path)
