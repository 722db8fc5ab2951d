"""What no single value shows: whether the named sections are whole, and agree with each other."""

import re

from dsec.config.sections import Config, Language, Service, hosts_in
from dsec.config.values import header_of
from dsec.errors import InvalidRequest
from dsec.network_rules import HostRule, parse_rule
from dsec.spec import is_gpu

# Flags take lists of these names, and `--constraint` has operators, so they hold no punctuation.
_NAME = r"\w[\w.-]{0,63}"


def check_config(config: Config) -> None:
    _check_names(config)
    _check_qos(config)
    _check_partitions(config)
    for name in config.burst:
        _check_pool(name, config)
    for name, service in config.services.items():
        _check_service(name, service)
    for name, language in config.languages.items():
        _check_language(name, language)


def _check_names(config: Config) -> None:
    names = [(header_of("qos", name), name, _NAME) for name in config.qos]
    names += [(header_of("partitions", name), name, _NAME) for name in config.partitions]
    names += [(header_of("burst", name), name, _NAME) for name in config.burst]
    for hosts, traits in config.nodes.items():
        header = header_of("nodes", hosts)
        if hosts.upper() == "ALL":
            raise InvalidRequest(f'{header}: name the nodes, as in [nodes."node[1-4]"]')
        try:
            hosts_in(hosts)
        except InvalidRequest as error:
            raise InvalidRequest(f"{header}: {error}") from None
        if any(map(is_gpu, traits.gres)):
            raise InvalidRequest(
                f"{header} gres: a node finds its GPUs; `gpus` can name their devices"
            )
        names += [(f"{header} features", name, _NAME) for name in traits.features]
        names += [(f"{header} gres", name, f"{_NAME}(:{_NAME})?") for name in traits.gres]
    for where, name, pattern in names:
        if not re.fullmatch(pattern, name, re.ASCII):
            raise InvalidRequest(
                f"{where}: {name!r} is no name; use up to 64 letters, digits, . _ and -"
            )


def _check_qos(config: Config) -> None:
    known = ", ".join(config.qos)
    if config.defaults.qos not in config.qos:
        raise InvalidRequest(f"[defaults] qos: {config.defaults.qos!r} is not one of {known}")
    for name, level in config.qos.items():
        where = f"{header_of('qos', name)} preempts"
        for victim in level.preempts:
            if victim not in config.qos:
                raise InvalidRequest(f"{where}: {victim!r} is not one of {known}")
            # Or the victim would be first in line for the room that it has just given up.
            if config.qos[victim].priority >= level.priority:
                raise InvalidRequest(
                    f"{where}: {victim} has the priority {config.qos[victim].priority}, and only"
                    f" one below {name}'s {level.priority} can be preempted"
                )


def _check_partitions(config: Config) -> None:
    defaults = [name for name, partition in config.partitions.items() if partition.default]
    if len(defaults) != 1:
        found = " and ".join(defaults) + " have" if defaults else "none has"
        raise InvalidRequest(f"one partition must be the default, but {found} `default = true`")
    for name, partition in config.partitions.items():
        try:
            _ = partition.node_names
        except InvalidRequest as error:
            raise InvalidRequest(f"{header_of('partitions', name)} nodes: {error}") from None


def _check_pool(name: str, config: Config) -> None:
    where, pool = header_of("burst", name), config.burst[name]
    if mistake := pool.mistake():
        raise InvalidRequest(f"{where} {mistake}")
    if not config.controller.listen:
        raise InvalidRequest(f'{where} needs a `listen` under [controller], such as "0.0.0.0:6817"')
    try:
        nodes = config.nodes_of_pool(name)
    except InvalidRequest as error:
        raise InvalidRequest(f"{where} nodes: {error}") from None
    if pool.min_nodes > len(nodes):
        raise InvalidRequest(f"{where} min_nodes is more than its {len(nodes)} nodes")
    for node in nodes:
        if (other := config.pool_of(node)) != name:
            raise InvalidRequest(f"{where} nodes: {node} is in the pool {other} too")
        if not any(node in (each.node_names or [node]) for each in config.partitions.values()):
            raise InvalidRequest(f"{where} nodes: {node} is in no partition; add it to one's nodes")


def _check_service(name: str, service: Service) -> None:
    def is_a(kind: type, text: str) -> bool:
        try:
            return isinstance(parse_rule(text.lower()), kind)
        except InvalidRequest:
            return False

    where, host = header_of("services", name), r"([\w.-]+|\[[\da-fA-F:.]+\])"
    if not is_a(str, name):
        raise InvalidRequest(
            f"{where}: a name has letters, digits, _ and -, and is not none or host"
        )
    if service == Service():
        raise InvalidRequest(f"{where} is empty; give it hosts or a mirror")
    for text in service.hosts:
        if not is_a(HostRule, text):
            raise InvalidRequest(f'{where} hosts: {text!r} is not like "pypi.org" or "*.lab:8443"')
    url = re.fullmatch(rf"(https?://{host}(:(?P<port>\d+))?(/[!-~]*)?)?", service.mirror, re.ASCII)
    if not (url and 0 < int(url["port"] or 80) < 65536):
        raise InvalidRequest(f'{where} mirror must be like "http://HOST:PORT/PATH", with no login')
    if not re.fullmatch(r"[\w.-]*|[\da-fA-F.]*:[\da-fA-F.]*:[\da-fA-F:.]*", service.address):
        raise InvalidRequest(f"{where} address must be a host or an address, with no port")


def _check_language(name: str, language: Language) -> None:
    where = header_of("languages", name)
    if not re.fullmatch(r"\w[\w.-]*", language.file) or not language.run:
        raise InvalidRequest(
            f'{where} needs file and run, such as "main.js" and ["node", "main.js"]'
        )
    if "\0" in "".join((*language.build, *language.run)):
        raise InvalidRequest(f"{where}: no command can hold a NUL")
    if language.warm and (
        language.build
        or "py" not in "".join(language.run[:-1])
        or language.run[-1] != language.file
    ):
        raise InvalidRequest(
            f"{where} warm needs a run that is a Python and the file, and no build"
        )
