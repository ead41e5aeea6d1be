import pytest

from tests.support.server import ROOT
from warmpix import InvalidArgumentError
from warmpix.cli import main
from warmpix.settings import ClusterSettings, EngineSettings, ServiceSettings, usable_cores


@pytest.mark.parametrize(
    ("text", "size"),
    [("4GiB", 4 << 30), ("1.5 gib", 3 << 29), ("2GB", 2 * 10**9), ("8Mi", 8 << 20), (" 77 ", 77)],
)
def test_sizes(text, size):
    assert EngineSettings.load(cache_size=text).cache_size == size


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("cache_size", size) for size in ("lots", "1,5GiB", "-1", -1, "4GiB!", "4 furlongs")],
        *[("buffer_growth_factor", factor) for factor in (0.99, 4.01, "nan", "fast")],
        *[("host_buffer_shrink_threshold", share) for share in (-0.1, 1.1, "nan")],
        ("device", "gpu"),
        ("cache_policy", "fifo"),
    ],
)
def test_bad_values_are_named_where_they_came_from(name, value, monkeypatch):
    with pytest.raises(InvalidArgumentError, match=f"^{name}="):
        EngineSettings.load(**{name: value})
    monkeypatch.setenv(f"WARMPIX_{name.upper()}", str(value))
    with pytest.raises(InvalidArgumentError, match=f"^WARMPIX_{name.upper()}="):
        EngineSettings.load()


def test_argument_beats_variable_beats_default(monkeypatch):
    defaults = EngineSettings.load()
    assert (defaults.buffer_growth_factor, defaults.host_buffer_shrink_threshold) == (1.1, 0.9)
    monkeypatch.setenv("WARMPIX_BUFFER_GROWTH_FACTOR", "2")
    assert EngineSettings.load(buffer_growth_factor=None).buffer_growth_factor == 2
    assert EngineSettings.load(buffer_growth_factor=3).buffer_growth_factor == 3


def test_cores_are_counted_within_a_containers_limit(monkeypatch, tmp_path):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr("warmpix.settings._CPU_LIMIT", tmp_path / "cpu.max")
    for text, cores in (("250000 100000\n", 3), ("max 100000\n", 64)):
        (tmp_path / "cpu.max").write_text(text)
        assert usable_cores() == cores


def test_unknown_setting():
    with pytest.raises(InvalidArgumentError, match="no setting named 'cachesize'"):
        EngineSettings.load(cachesize=1)


def test_the_command_reports_a_bad_flag_in_one_line(capsys):
    assert main(["serve", "--cache-size", "lots"]) == 1
    assert capsys.readouterr().err.startswith("warmpix: cache_size='lots': expected a size")


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text()
    names = [
        *EngineSettings.model_fields,
        *ServiceSettings.model_fields,
        *ClusterSettings.model_fields,
    ]
    assert [name for name in names if f"`{name}`" not in page] == []
