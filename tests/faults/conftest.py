import secrets

import pytest


@pytest.fixture
def folder(public):
    (folder := public / secrets.token_hex(4)).mkdir()
    return folder
