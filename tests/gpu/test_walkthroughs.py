import pytest

from tests.support.gpu import gpu_environment
from tests.support.walkthroughs import ON_CUDA, follow

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize("name", ON_CUDA)
def test_a_walkthrough_goes_as_it_is_written(tmp_path, name):
    follow(name, tmp_path, gpu_environment())
