import psutil
import pytest

from plait_worker.precompile import precompiling
from tests.support.cluster import eventually, is_running


def compilers():
    running = filter(is_running, psutil.Process().children())
    return [child for child in running if "plait_worker.precompile" in child.cmdline()]


def test_a_worker_that_ends_early_leaves_no_compiler_behind(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    with precompiling(delay=3600):
        assert compilers() == []
    with precompiling(delay=0):
        [compiler] = eventually(compilers, "the compiler")
    assert not is_running(compiler)


@pytest.mark.slow
def test_the_loops_are_compiled_into_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    with precompiling(delay=0):
        [compiler] = eventually(compilers, "the compiler")
        eventually(lambda: compiler.nice() == 19, "it to give way")
        eventually(lambda: not is_running(compiler), "its end", timeout=500)
    assert any("descend" in path.name for path in tmp_path.rglob("*.nbc"))
