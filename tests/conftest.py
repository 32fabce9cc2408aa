import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from circlet.interpreter import engines

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session", autouse=True)
def configure_compiler(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CIRCLET_CACHE_DIR", str(tmp_path_factory.mktemp("code-cache")))
        patch.setenv("CIRCLET_VERIFY", "1")
        yield


@pytest.fixture(scope="session")
def zoo():
    """Return the directory of third-party models, or skip the test if CIRCLET_ZOO is not set."""
    if not os.environ.get("CIRCLET_ZOO"):
        pytest.skip("CIRCLET_ZOO is not set")
    return Path(os.environ["CIRCLET_ZOO"])


class _SkipUnavailableImports:
    """An import hook that skips each test, or test module, that needs a package with no build for 3.15."""

    def find_spec(self, name, path, target=None):
        if name in ("ai_edge_litert", "tflite_micro", "h5py"):
            pytest.skip(f"{name} has no build for this Python version", allow_module_level=True)


if sys.version_info >= (3, 15):
    sys.meta_path.append(_SkipUnavailableImports())  # last, so it sees only imports that would fail


@pytest.fixture
def compile_spy(monkeypatch, tmp_path):
    """Record each compilation of a native program. The disk cache starts empty, so that it hides none."""
    monkeypatch.setenv("CIRCLET_CACHE_DIR", str(tmp_path / "cache"))
    with patch.object(engines, "compile_program", wraps=engines.compile_program) as spy:
        yield spy
