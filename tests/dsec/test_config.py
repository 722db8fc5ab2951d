import pytest

from dsec.config import Config, load_config
from dsec.errors import InvalidRequest
from dsec.units import GIB

SETTINGS = '[defaults]\nmemory_bytes = "4G"\ntime_limit_s = "10m"\n[limits]\nrow_bytes = "2K"\n'


def test_without_a_file_every_setting_has_its_default(tmp_path):
    assert load_config(tmp_path / "dsec.toml") == Config()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_sizes_and_times_are_read_however_the_file_was_saved(tmp_path, encoding, line_end):
    path = tmp_path / "dsec.toml"
    path.write_bytes(SETTINGS.replace("\n", line_end).encode(encoding))
    config = load_config(path)
    assert (config.defaults.memory_bytes, config.defaults.time_limit_s) == (4 * GIB, 600)
    assert config.limits.row_bytes == 2048


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[limits]\narray_task = 5", "array_task"),
        ("[limit]", "limit"),
        ("[limits]\narray_tasks = 0", "array_tasks"),
        ('[defaults]\nmemory_bytes = "lots"', "'lots' is not a size"),
        ('[defaults]\ntime_limit_s = "10"', 'time_limit_s: "10" has no unit; write "10m"'),
        ('[defaults]\nmemory_bytes = "512"', 'write "512M"'),
        ("[defaults]\nmemory_bytes = 512", "512 is not a size of at least 4M"),
        ("[defaults]\nmemory_bytes = 4G", 'line 2: put it in quotes: memory_bytes = "4G"'),
        ("[defaults]\nmem = 1", "it has cpus, memory_bytes"),
        ('[defaults]\ncpus = "two"', "cpus: 'two' is not a number of at least 0.01"),
        ("cpus = 2", "`cpus` belongs under [defaults]"),
        ('[node]\nlisten = "6817"', "[node] listen: '6817' is not HOST:PORT"),
        ("\n[limits", "table declaration"),
    ],
)
def test_a_bad_setting_is_refused_with_its_file_and_cause(tmp_path, text, cause):
    path = tmp_path / "dsec.toml"
    path.write_text(text)
    with pytest.raises(InvalidRequest) as refusal:
        load_config(path)
    file, _, message = str(refusal.value).partition(": ")
    assert file == str(path)
    assert cause in message


def test_a_number_that_has_no_unit_may_be_in_quotes(tmp_path):
    (path := tmp_path / "dsec.toml").write_text('[defaults]\ncpus = "2"')
    assert load_config(path).defaults.cpus == 2
