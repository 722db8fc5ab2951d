"""Clusters that speak TLS on loopback, with nodes and clients that have homes of their own."""

from contextlib import ExitStack, contextmanager

from benchmarks.harness.ports import free_ports
from tests.support.accounts import current_account
from tests.support.clusters import private_cluster


class Site:
    """`head` has the controller and no node."""

    def __init__(self, stack, config=""):
        self._stack = stack
        address = f"127.0.0.1:{free_ports(1)[0]}"
        self.url = f"https://{address}"
        own = f'[controller]\nlisten = "{address}"\ntls_on_loopback = true\n'
        self.head = self.host(own + config)
        self.head.up("--nodes 0")
        self.token = self.head.home.token.read_text().strip()

    def host(self, config=None):
        return self._stack.enter_context(private_cluster(current_account(), config))

    def enrol(self, name, flags=""):
        self.head.run(f"dsec enrol {name} {flags}")
        return self.head.folder / f"{name}.json"

    def join(self, name, flags=""):
        host = self.host()
        file = self.enrol(name)
        host.run(f"dsec join {file} --cpus 2 --mem 4G --listen 127.0.0.1:0 {flags}")
        return host

    def client(self, url=None):
        """A terminal that has a URL, a token and the CA's certificate."""
        client = self.host()
        client.env |= {
            "DSEC_URL": url or self.url,
            "DSEC_TOKEN": self.token,
            "DSEC_CA": str(self.head.home.ca),
        }
        return client


@contextmanager
def new_site(config=""):
    with ExitStack() as stack:
        yield Site(stack, config)
