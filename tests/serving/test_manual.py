"""The commands of docs/serving.md, with curl."""

import pytest
from docs.test_docs import PAGES
from support.servers import transcript_of

pytestmark = pytest.mark.heavy


def test_the_commands_print_what_the_page_shows(tmp_path):
    (tmp_path / "pipeline.py").write_text(PAGES["serving.md"]["python"][0])
    shown, printed = zip(*transcript_of(PAGES["serving.md"]["console"][0], tmp_path), strict=True)
    assert printed == shown and len(shown) == 5
