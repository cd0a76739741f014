from functools import cache

import pytest

from tests.support.peaks import record_program


@pytest.fixture(scope="package")
def recorded(tmp_path_factory):
    """The recording of a program of peak_programs.py on the CPU, made once."""
    folder = tmp_path_factory.mktemp("peaks")
    return cache(lambda name: record_program(folder, "cpu", name))
