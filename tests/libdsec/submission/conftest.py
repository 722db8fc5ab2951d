import pytest

from dsec.errors import DSecError
from libdsec.submission import build_submission


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The current folder, which is empty."""
    monkeypatch.chdir(tmp_path)
    return tmp_path.resolve()


@pytest.fixture
def refusal():
    """The message with which a submission is refused. By default its command is `true`."""

    def refuse(*script, **options):
        with pytest.raises(DSecError) as caught:
            build_submission(*script, **({} if script else {"wrap": "true"}) | options)
        return str(caught.value)

    return refuse
