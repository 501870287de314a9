"""Whatever goes wrong in bitlathe's import hook, the program's own import succeeds."""

import importlib
import sys
import warnings

import pytest

from bitlathe.integrations.lazy import import_after


@pytest.fixture
def library(tmp_path, monkeypatch):
    (tmp_path / "some_library.py").write_text("answer = 42")
    (tmp_path / "some_adapter.py").write_text("from some_library import _private")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield "some_library"
    del sys.modules["some_library"]


def test_an_adapter_that_fails_gives_a_warning(library):
    import_after(library, "some_adapter")
    with pytest.warns(RuntimeWarning, match="this version of some_library.*_private"):
        assert importlib.import_module(library).answer == 42


def test_even_if_the_library_came_first_and_warnings_are_errors(library):
    importlib.import_module(library)
    with warnings.catch_warnings(action="error"):
        import_after(library, "some_adapter")
    assert "some_adapter" not in sys.modules
