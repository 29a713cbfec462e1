"""The answer that every script must find."""

import pytest

from tests.processes import FIT


@pytest.fixture(scope="module")
def answer():
    namespace = {}
    exec(FIT, namespace)
    return namespace["fit"]()
