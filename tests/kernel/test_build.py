"""The other tests skip what needs the kernels, so this one must notice that they are missing."""

import os
import shlex
import shutil
import sys

import pytest

from normjax._backends import cpu


@pytest.mark.skipif(sys.platform == "win32", reason="the kernels are not built on Windows")
def test_the_kernels_are_built_where_there_is_a_compiler():
    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    if shutil.which(compiler) is None:
        pytest.skip(f"there is no {compiler} to build the kernels with")
    reason = cpu.unavailable()
    assert reason is None, (
        f"{compiler} is present, but {reason}. `pip install --verbose --editable .` shows why."
    )
