import tomllib

import pytest

from dsec.cluster import template
from dsec.cluster.editing import with_settings
from dsec.errors import InvalidRequest


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("section", ["", '[ database ] # ours\r\nurl = "old"\r\n\r\n'])
def test_a_setting_is_changed_and_all_else_is_kept(tmp_path, encoding, section):
    path = tmp_path / "dsec.toml"
    path.write_bytes(f'# Für uns.\r\n{section}[other]\r\nurl = "stays"'.encode(encoding))
    text = with_settings(path, "database", {"url": 'a"\\1é'})
    assert tomllib.loads(text) == {"database": {"url": 'a"\\1é'}, "other": {"url": "stays"}}
    assert text.startswith("# Für uns.\n")


def test_a_setting_replaces_its_comment_in_the_template(tmp_path):
    template.write_if_missing(path := tmp_path / "dsec.toml")
    text = with_settings(path, "database", {"url": "new"})
    assert text == path.read_text().replace('[database]\n# url = ""', '[database]\nurl = "new"')


def test_a_section_that_is_written_another_way_is_refused(tmp_path):
    (path := tmp_path / "dsec.toml").write_text('database = { url = "" }\n')
    with pytest.raises(InvalidRequest, match=r"under \[database\]"):
        with_settings(path, "database", {"url": "new"})
