from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsec.allowlist import resolve
from dsec.config import Service, load_config
from dsec.errors import InvalidRequest, LimitExceeded
from dsec.network_rules import PROTOCOLS, format_rules, parse_rule, read_rules
from dsec.services import known_services, mirror_variables

SERVICES = known_services({})


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("pypi", "pypi"),
        ("example.com", ("example.com", (80, 443))),
        ("*.example.com.:8443/tcp", ("*.example.com", (8443,))),
        ("192.0.2.7:443/tcp", (ip_network("192.0.2.7"), range(443, 444), ("tcp",))),
        ("10.0.0.0/8:80-82", (ip_network("10.0.0.0/8"), range(80, 83), ("tcp", "udp"))),
        ("10.0.0.0/8/icmp", (ip_network("10.0.0.0/8"), range(1), ("icmp",))),
        ("2001:db8::/32", (ip_network("2001:db8::/32"), range(1), PROTOCOLS)),
        ("[2001:db8::1]:53/udp", (ip_network("2001:db8::1"), range(53, 54), ("udp",))),
        ("[2001:db8::]/32:1", (ip_network("2001:db8::/32"), range(1, 2), ("tcp", "udp"))),
    ],
)
def test_each_form_of_rule(text, parts):
    assert parse_rule(text) == parts


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("10.0.0.1/8", "host bits"),
        ("192.0.2.300", "192.0.2.300"),
        ("192.0.2.7:0", "1 to 65535"),
        ("192.0.2.7:443/sctp", "tcp, udp, icmp"),
        ("192.0.2.7:7/icmp", "no ports"),
        ("127.0.0.1:8000", "own loopback"),
        ("example.com:53/udp", "give its address"),
        ("https://example.com", "no scheme and no path; write .example.com."),
        ("pypi,host", "can only stand alone"),
        ("pypi,!PyPI", "both allowed and denied"),
        ({"pypi": "yes"}, "True or False"),
        (7, "not int"),
    ],
)
def test_a_bad_rule_names_its_cause(rules, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read_rules(rules)


def test_a_list_as_people_paste_it_reads_like_a_clean_one():
    rules = read_rules("\ufeffPyPI; !npm,\r\n\r\n 192.0.2.7:443 ,")
    assert format_rules(rules) == "pypi,!npm,192.0.2.7:443"


def test_the_ports_of_a_span_count_against_the_limit():
    with pytest.raises(LimitExceeded, match="4,096"):
        read_rules("192.0.2.7:1-65535")


@settings(derandomize=True, max_examples=300)
@given(st.text("0123456789abcf.:/[]*-!,tpud ", max_size=30))
def test_any_text_is_read_or_refused(text):
    try:
        rules = read_rules(text)
    except (InvalidRequest, LimitExceeded):
        return
    assert not rules or read_rules(format_rules(rules)) == rules


def test_the_narrowest_name_decides():
    allowed = resolve(read_rules("*.example.com !bad.example.com * !*.org pypi"), SERVICES)
    hosts = ("a.b.example.com", "bad.example.com", "notexample.com", "gnu.org", "pypi.org")
    assert [bool(allowed.find(host, 443)) for host in hosts] == [True, False, True, False, True]
    assert allowed.find("pypi.org", 22) is None


def test_a_denied_range_binds_the_proxy_too():
    allowed = resolve(read_rules("* !10.0.0.0/8 10.1.0.0/16:443"), SERVICES)
    asked = (("10.2.0.1", 443), ("10.1.0.1", 443), ("10.1.0.1", 80), ("11.0.0.1", 80), ("a::", 80))
    denied = [allowed.denies(ip_address(address).packed, port) for address, port in asked]
    assert denied == [True, False, True, False, False]


def test_mirrors_on_one_host_and_port_cannot_be_told_apart():
    services = known_services(
        {name: Service(mirror=f"https://lab/{name}") for name in ("pypi", "npm")}
    )
    assert resolve({"pypi": True, "npm": True}, services).find("lab", 443)
    for rules in ({"pypi": True, "npm": False}, {"pypi": True}):
        with pytest.raises(InvalidRequest, match="can't be told apart"):
            resolve(rules, services)


def test_a_mirror_takes_the_place_of_the_usual_hosts_and_tls_is_still_checked():
    services = known_services({"pypi": Service(mirror="https://mirror.lab:8443/simple")})
    assert resolve({"pypi": True}, services).find("pypi.org", 443) is None
    variables = mirror_variables(services)
    assert variables["PIP_INDEX_URL"] == "https://mirror.lab:8443/simple"
    assert "PIP_TRUSTED_HOST" not in variables


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[services.pypi]\nmirror = "mirror.lab/simple"', "must be like"),
        ('[services.pypi]\nmirror = "https://me:secret@mirror.lab"', "with no login"),
        ('[services.x]\nhosts = "a.lab"', "a list of names"),
        ('[services.x]\nhosts = ["10.0.0.1"]', "'10.0.0.1' is not like"),
        ('[services.x]\nhosts = ["a.lab"]\naddress = "10.0.0.1:80"', "with no port"),
        ("[services.host]", "not none or host"),
        ('[network]\nguarded = ["10.0.0.1/8"]', r"\[network\] guarded: .* host bits set$"),
    ],
)
def test_a_bad_setting_names_its_place(tmp_path, text, cause):
    (tmp_path / "dsec.toml").write_text(text)
    with pytest.raises(InvalidRequest, match=cause):
        load_config(tmp_path / "dsec.toml")
