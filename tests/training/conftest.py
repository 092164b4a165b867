import pytest

from pano_models.street import write


@pytest.fixture(scope="session")
def street(tmp_path_factory):
    write(folder := tmp_path_factory.mktemp("data") / "street", scenes=12, height=24)
    return folder
