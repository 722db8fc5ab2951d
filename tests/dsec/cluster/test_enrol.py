import pytest
from msgspec.structs import replace

from dsec import api, briefing
from dsec.cluster.enrol import expand_hosts
from dsec.config import load_config
from dsec.errors import InvalidRequest
from dsec.home import Home
from dsec.store.credentials import keys_in


def test_host_lists_may_be_pasted_from_a_file_and_name_each_host_once():
    lists = ("node[008-010,012]", "\ufeffgpu1\r\n\r\ngpu2, node009\r\n")
    assert expand_hosts(lists) == ["node008", "node009", "node010", "node012", "gpu1", "gpu2"]


@pytest.mark.parametrize("text", ["", "node[1-", "-oProxyCommand=x", "a;b", "n[1-99999999]"])
def test_what_is_no_host_list_is_refused(text):
    with pytest.raises(InvalidRequest):
        expand_hosts((text,))


@pytest.mark.parametrize(
    ("text", "hint"),
    [("# mine\na", "comments"), ("./hosts", "cat FILE"), ("me@a", "-l"), ("a:22", "SSH config")],
)
def test_a_usual_mistake_in_a_host_list_gets_a_hint(text, hint):
    with pytest.raises(InvalidRequest, match=hint):
        expand_hosts((text,))


def test_a_node_gets_the_clusters_settings_under_its_own_and_nothing_of_the_database(tmp_path):
    (tmp_path / "head.toml").write_text(
        '[database]\nurl = "postgresql://dsec@db/dsec"\n[node]\nmounted_layers = 7\n'
        '[store]\nlocation = "s3://bucket"\nendpoint = "https://inner"\n[qos.bulk]\npriority = 3\n'
    )
    cluster = load_config(tmp_path / "head.toml")
    settings = briefing.settings_for_nodes(cluster)
    assert "database" not in settings
    assert settings["node"] == {"mounted_layers": 7}

    (home := Home(tmp_path / "home")).create()
    (node := home.node("far")).create()
    home.config.write_text('[store]\nendpoint = "https://outer"\n[node]\napparmor = false\n')
    keys = ("id", "se%cret", "")
    told = api.Briefing(settings=settings, urls=[], store_owner="", store_keys=keys, linked_pid=0)
    config = briefing.apply(home, node, told)
    assert (config.node, config.qos) == (replace(cluster.node, apparmor=False), cluster.qos)
    assert (config.store.location, config.store.endpoint) == ("s3://bucket", "https://outer")
    assert keys_in(node.store_keys).secret == "se%cret"
