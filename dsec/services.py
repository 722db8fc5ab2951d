"""Names such as `pypi`, by which a rule allows a whole service. `[services.NAME]` changes them."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from dsec.config import Service

# A mirror that is given by its address has this name inside, after the service's own.
_ALIAS_DOMAIN = "dsec.internal"

_BUILT_IN = {
    "apt": Service(
        hosts=(
            *("deb.debian.org", "security.debian.org"),
            *("archive.ubuntu.com", "security.ubuntu.com", "ports.ubuntu.com"),
        )
    ),
    "conda": Service(
        hosts=("conda.anaconda.org", "repo.anaconda.com"), env={"CONDA_CHANNEL_ALIAS": "{url}"}
    ),
    "crates": Service(hosts=("crates.io", "index.crates.io", "static.crates.io")),
    "github": Service(hosts=("github.com", "*.github.com", "*.githubusercontent.com")),
    "go": Service(hosts=("proxy.golang.org", "sum.golang.org"), env={"GOPROXY": "{url}"}),
    "huggingface": Service(
        hosts=("huggingface.co", "*.huggingface.co", "*.hf.co"), env={"HF_ENDPOINT": "{url}"}
    ),
    "maven": Service(hosts=("repo.maven.apache.org", "repo1.maven.org")),
    "npm": Service(
        hosts=("registry.npmjs.org", "registry.yarnpkg.com"),
        env={"NPM_CONFIG_REGISTRY": "{url}", "YARN_REGISTRY": "{url}"},
    ),
    "pypi": Service(
        hosts=("pypi.org", "files.pythonhosted.org"),
        env={
            **dict.fromkeys(("PIP_INDEX_URL", "UV_DEFAULT_INDEX"), "{url}"),
            **dict.fromkeys(("PIP_TRUSTED_HOST", "UV_INSECURE_HOST"), "{plain_host}"),
        },
    ),
    "rubygems": Service(hosts=("rubygems.org", "index.rubygems.org")),
}


def known_services(configured: Mapping[str, Service]) -> dict[str, Service]:
    """The built-in ones, with what the config adds and changes."""
    known = dict(_BUILT_IN)
    for name, given in configured.items():
        base = _BUILT_IN.get(name.lower(), Service())
        env = given.env or base.env
        # Tools that are sent to the mirror have no use for the usual hosts.
        hosts = given.hosts or (() if given.mirror and env else base.hosts)
        known[name.lower()] = Service(hosts, given.mirror, given.address, env)
    return known


def mirror_host(name: str, service: Service) -> str:
    """The name by which a sandbox reaches the service's mirror."""
    host = urlsplit(service.mirror).hostname or ""
    is_address = host == "localhost" or ":" in host or host.replace(".", "").isdecimal()
    return f"{name}.{_ALIAS_DOMAIN}" if is_address else host


def mirror_variables(services: Mapping[str, Service]) -> dict[str, str]:
    """What sends tools to the mirrors. Every sandbox has them, since its rules may come later."""
    variables = {}
    for name, service in services.items():
        if service.mirror:
            url = urlsplit(service.mirror)
            host = mirror_host(name, service) + (f":{url.port}" if url.port else "")
            for variable, text in service.env.items():
                text = text.replace("{url}", url._replace(netloc=host).geturl())
                if text := text.replace("{plain_host}", host * (url.scheme == "http")):
                    variables[variable] = text
    return variables
