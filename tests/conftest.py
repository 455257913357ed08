import os

import pytest

import tiny


@pytest.fixture(scope="session", autouse=True)
def _no_settings_from_the_environment():
    for name in [name for name in os.environ if name.startswith("MORTICE_")]:
        del os.environ[name]


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A checkpoint's folder, and transformers' model of it."""
    folder = tmp_path_factory.mktemp("llama")
    return folder, tiny.make(folder)
