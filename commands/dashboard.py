"""`dsec dashboard`: a link that logs in."""

import os
import sys
from urllib.parse import urlsplit

import click

from dsec import api
from dsec.commands.display import inert
from dsec.tls import is_loopback
from libdsec.transport.blocking import Connection


@click.command()
def dashboard() -> None:
    """Print a link that logs a browser in to the dashboard, as you. It works once.

    Example: xdg-open "$(dsec dashboard)"
    """
    with Connection() as connection:
        link = connection.call(api.DASHBOARD_LINK, api.Nothing())
        host = urlsplit(connection.url).hostname
    click.echo(inert(link.url))
    if not sys.stdout.isatty():
        return
    click.echo(f"Open it by {link.expires_at.astimezone():%H:%M}. It works once.", err=True)
    url = urlsplit(link.url)
    is_far = host is not None and not is_loopback(host)
    if is_loopback(url.hostname or "") and (is_far or "SSH_CONNECTION" in os.environ):
        tunnel = f"ssh -N -L {url.port}:{url.netloc} {host if is_far else os.uname().nodename}"
        click.echo(inert(f"From another machine, first run there: {tunnel}"), err=True)
