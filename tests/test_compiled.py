import os
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("is_private", [True, False])
def test_loops_compile_where_numba_finds_no_folder_to_write_to(tmp_path, is_private):
    # Files in the folders' places stop root too, which no mode would.
    for blocked in ("__pycache__", "home"):
        (tmp_path / blocked).touch()
    cache = tmp_path / f"plait-numba-{os.getuid()}"
    if not is_private:
        cache.mkdir()
        cache.chmod(0o777)
    script = tmp_path / "loop.py"
    script.write_text(
        "from plait.compiled import compiled\n"
        "@compiled\ndef double(x): return 2 * x\n"
        "print(double(21), sum(double.stats.cache_hits.values()))"
    )
    environment = {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path)}
    runs = [subprocess.check_output([sys.executable, script], env=environment) for _ in range(2)]
    assert runs == [b"42 0\n", b"42 1\n" if is_private else b"42 0\n"]


@pytest.mark.slow
def test_a_compiler_killed_after_an_upgrade_leaves_no_old_loop_in_use(tmp_path):
    script = tmp_path / "loop.py"
    source = (
        "import os, sys\n"
        "from numba.core.caching import IndexDataCacheFile\n"
        "from plait.compiled import compiled\n"
        "if 'die' in sys.argv: IndexDataCacheFile._save_data = lambda *_: os._exit(9)\n"
        "@compiled\ndef scale(x): return {} * x\n"
        "print(scale(21))"
    )
    script.write_text(source.format(2))
    assert subprocess.check_output([sys.executable, script]) == b"42\n"
    script.write_text(source.format(10))
    assert subprocess.call([sys.executable, script, "die"]) == 9
    assert subprocess.check_output([sys.executable, script]) == b"210\n"


@pytest.mark.slow
def test_a_prebuilt_cache_serves_its_own_cpu_type_and_source_alone(tmp_path):
    script = tmp_path / "loop.py"
    source = (
        "from plait.compiled import compiled\n"
        "@compiled\ndef scale(x): return {} * x\n"
        "print(scale(21), 'cached' if scale.stats.cache_hits else 'compiled')"
    )

    def run(**variables):
        return subprocess.check_output([sys.executable, script], env=variables, text=True).strip()

    script.write_text(source.format(2))
    assert run() == "42 compiled"
    # With another cache folder, Numba ignores the package's just as if that were read-only.
    elsewhere = {"NUMBA_CACHE_DIR": str(tmp_path / "elsewhere")}
    assert run(**elsewhere) == "42 cached"
    assert run(**elsewhere, NUMBA_CPU_NAME="generic") == "42 compiled"
    assert run(**elsewhere, NUMBA_CPU_NAME="generic") == "42 cached"
    script.write_text(source.format(3))
    assert run(**elsewhere) == "63 compiled"
