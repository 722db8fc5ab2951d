"""Logging a browser in to the dashboard."""

from datetime import datetime

from dsec.api.base import Nothing, Report, Route


class DashboardLink(Report, frozen=True, kw_only=True):
    """It works once, and shows what the caller may see."""

    url: str
    expires_at: datetime


DASHBOARD_LINK = Route("POST", "/v1/dashboard/link", Nothing, DashboardLink)
