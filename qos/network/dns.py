"""Answers each allowed name with the gateway's address. No question ever leaves the node."""

import asyncio
from collections.abc import Callable
from typing import Any

from dnslib import QTYPE, RCODE, RR, A, DNSError, DNSRecord

from dsec.qos.network.tenant import Tenant
from dsec.spec import GATEWAY_ADDRESS

PORT = 53
_MAX_QUESTION_BYTES = 512


class Resolver(asyncio.DatagramProtocol):
    def __init__(self, tenant_at: Callable[[str], Tenant | None]) -> None:
        self._tenant_at = tenant_at

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def datagram_received(self, data: bytes, addr: tuple[Any, ...]) -> None:
        if (tenant := self._tenant_at(addr[0])) and (reply := answer(tenant, data)):
            self._transport.sendto(reply, addr)


def answer(tenant: Tenant, data: bytes) -> bytes | None:
    try:
        request = DNSRecord.parse(data[:_MAX_QUESTION_BYTES])
        if request.header.qr or len(request.questions) != 1:
            return None
        question, reply = request.q, request.reply()
        host = str(question.qname).lower().removesuffix(".")
        if not tenant.resolves(host):
            reply.header.rcode = RCODE.NXDOMAIN
            # Resolvers ask for both families, and programs look their own addresses up.
            if question.qtype not in (QTYPE.AAAA, QTYPE.PTR):
                tenant.denied.add(host)
        elif question.qtype == QTYPE.A:
            reply.add_answer(RR(question.qname, QTYPE.A, rdata=A(GATEWAY_ADDRESS), ttl=0))
        return bytes(reply.pack())
    except (DNSError, ValueError, RecursionError):
        return None
