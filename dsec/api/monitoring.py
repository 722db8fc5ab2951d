"""What a monitoring system asks for, and the description of the API itself."""

from typing import Any

from dsec.api.base import Nothing, Report, Route


class TargetGroup(Report, frozen=True, kw_only=True):
    """As Prometheus's HTTP service discovery takes it."""

    targets: list[str]
    labels: dict[str, str]


# Served by the controller and by nodes, at the path where Prometheus looks by default.
METRICS = Route("GET", "/metrics", Nothing, bytes, media_type="text/plain")
# The nodes that listen on TCP.
SCRAPE_TARGETS = Route("GET", "/v1/nodes/targets", Nothing, list[TargetGroup])
OPENAPI = Route("GET", "/v1/openapi.json", Nothing, dict[str, Any])
