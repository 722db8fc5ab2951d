"""What the gateway reads from sandboxes."""

import asyncio
import ssl
from contextlib import suppress

from dnslib import RCODE, DNSRecord
from hypothesis import given, settings
from hypothesis import strategies as st

from dsec.allowlist import resolve
from dsec.qos.network import dns
from dsec.qos.network.hello import read_hello, server_name
from dsec.qos.network.tenant import Tenant

QUESTION = bytes(DNSRecord.question("Pypi.ORG").pack())
mutations = st.lists(st.tuples(st.integers(0, 600), st.integers(0, 255)), max_size=4)


def tenant():
    return Tenant(2, resolve({"pypi.org": True}, {}))


def client_hello(host):
    sent = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), sent, False, host).do_handshake()
    return sent.read()[5:]


HELLO = client_hello("pypi.org")


def mutated(data, changes):
    data = bytearray(data)
    for place, value in changes:
        data[place % len(data)] = value
    return bytes(data)


async def test_a_hello_in_many_records_is_read_and_passed_on_whole():
    pieces = [HELLO[:3], *(HELLO[at : at + 40] for at in range(3, len(HELLO), 40))]
    raw = b"".join(b"\x16\x03\x01" + len(piece).to_bytes(2) + piece for piece in pieces)
    reader = asyncio.StreamReader()
    reader.feed_data(raw[1:] + b"later")
    assert await read_hello(reader) == ("pypi.org", raw)


@settings(derandomize=True, max_examples=300)
@given(mutations)
def test_a_mangled_hello_gives_no_name_that_it_does_not_hold(changes):
    hello = mutated(HELLO, changes)
    assert server_name(hello) in hello.decode("latin-1").lower()


def test_dns_answers_an_allowed_name_in_any_case_and_counts_any_other():
    asker = tenant()
    assert len(DNSRecord.parse(dns.answer(asker, QUESTION)).rr) == 1
    refusal = dns.answer(asker, DNSRecord.question("secret.pypi.org", "TXT").pack())
    assert DNSRecord.parse(refusal).header.rcode == RCODE.NXDOMAIN
    assert asker.denied.targets == {"secret.pypi.org": 1}


@settings(derandomize=True, max_examples=300)
@given(mutations)
def test_a_mangled_question_gets_no_address_for_another_name(changes):
    if reply := dns.answer(tenant(), mutated(QUESTION, changes)):
        assert all(record.rname == "pypi.org" for record in DNSRecord.parse(reply).rr)
