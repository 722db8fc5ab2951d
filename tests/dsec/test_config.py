import pytest

from dsec.config import Config, NodeTraits, Qos, load_config
from dsec.errors import InvalidRequest
from dsec.units import GIB

LISTEN = '[controller]\nlisten = "0.0.0.0:6817"\n'
POOL = '[burst.a]\nnodes = "a[1-2]"\ncpus = 1\nmemory_bytes = "1G"\n'
SETTINGS = '[defaults]\nmemory_bytes = "4G"\ntime_limit_s = "10m"\n[limits]\nrow_bytes = "2K"\n'


def test_without_a_file_every_setting_has_its_default(tmp_path):
    assert load_config(tmp_path / "dsec.toml") == Config()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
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
        ("[defaults]\ncpus =\xa02", "'cpus =\\xa02'"),
        ("[qos.high]\npriorty = 1", "[qos.high] has no setting `priorty`; it has priority"),
        ("[qos]\npriority = 1", "`priority` belongs under [qos.NAME]"),
        ("[qos]\nurgent = 1", "`urgent` needs a section of its own, [qos.urgent]"),
        ('[qos.low]\ngrace_s = "10"', '[qos.low] grace_s: "10" has no unit'),
        ('[qos.high]\npreempts = "low"', "'low' is not a list of names"),
        ('[qos.high]\npreempts = ["lo"]', "'lo' is not one of high, normal, low"),
        ('[qos.low]\npreempts = ["high"]', "only one below low's 0 can be preempted"),
        ('[qos."a,b"]', "'a,b' is no name"),
        ('[defaults]\nqos = "best"', "[defaults] qos: 'best' is not one of"),
        ("[partition.gpu]", "[partitions.NAME]"),
        ('[partitions.a]\nnodes = "node[1-"', "[partitions.a] nodes: 'node[1-' is not a host list"),
        ('[partitions.a]\nnodes = ["node1"]', "is not a host list"),
        ("[partitions.a]\ndefault = true\n[partitions.b]\ndefault = true", "a and b have"),
        ("[partitions.a]\ndefault = false", "none has `default = true`"),
        ("[nodes.node[1-4]]", 'line 1: put the nodes in quotes: [nodes."node[1-4]"]'),
        ('[nodes."a b"]', "'a b' is not a host list"),
        ('[nodes.a]\nfeatures = ["x|y"]', "[nodes.a] features: 'x|y' is no name"),
        ("[nodes.a]\ngres = { fpga = 0 }", "is not a table of counts above zero"),
        ("[burst.a]", "[burst.a] needs nodes, cpus and memory_bytes"),
        (POOL, "[burst.a] needs either sbatch, which may be [], or both start and stop"),
        (POOL + 'sbatch = []\nstart = ["x"]', "needs either sbatch"),
        (POOL + 'sbatch = "-p batch"', "'-p batch' is not a list of flags"),
        (POOL + "sbatch = []", "needs a `listen` under [controller]"),
        (LISTEN + POOL + "sbatch = []\nmin_nodes = 3", "more than its 2 nodes"),
        (LISTEN + POOL + 'sbatch = []\n[partitions.p]\nnodes = "a1"', "a2 is in no partition"),
        ('[monitoring]\nhealth_program = "nhc"', "'nhc' is not a list of words"),
        ('[monitoring]\nscrape_token_sha256 = "secret"', "the 64 digits of sha256sum"),
        ('[node]\nfeatures = ["x"]', "`features` belongs under [nodes.NAME]"),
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


def load(tmp_path, text):
    (path := tmp_path / "dsec.toml").write_text(text)
    return load_config(path)


def test_a_qos_section_changes_a_built_in_one_or_adds_to_them(tmp_path):
    qos = load(tmp_path, '[qos.high]\ngrace_s = "1m"\n[qos.bulk]\npriority = 10').qos
    assert qos == Config().qos | {"high": Qos(100, ("low",), 60), "bulk": Qos(10)}


def test_partitions_replace_the_built_in_one_and_the_first_is_the_default(tmp_path):
    text = '[partitions.a]\nnodes = "node[1-2], big"\n[partitions.b]\n'
    config = load(tmp_path, text)
    names = {name: partition.node_names for name, partition in config.partitions.items()}
    assert names == {"a": {"node1", "node2", "big"}, "b": None}
    assert config.default_partition == "a"
    assert load(tmp_path, text + "default = true").default_partition == "b"


def test_a_node_has_the_traits_of_every_section_that_names_it(tmp_path):
    config = load(
        tmp_path,
        '[nodes."node[1-2]"]\nfeatures = ["a"]\ngres = { x = 1, "y:z" = 1 }\n'
        '[nodes.node2]\nfeatures = ["b", "a"]\ngres = { x = 4 }',
    )
    assert config.traits_of("node2") == NodeTraits(("a", "b"), {"x": 4, "y:z": 1})
    assert config.traits_of("node3") == NodeTraits()
