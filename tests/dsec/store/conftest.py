import pytest

from tests.support.stores import folder_store


@pytest.fixture(params=["folder", "s3"])
def objects(request, tmp_path):
    """An empty store of each kind."""
    if request.param == "folder":
        return folder_store(tmp_path / "store")
    store = request.getfixturevalue("s3").open()
    store.mark()
    return store
