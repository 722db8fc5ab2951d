"""`dimage`: imports, packs and removes images, workspaces and toolkits."""

import os
import shutil
import sys
import tempfile
from contextlib import ExitStack
from typing import IO

import click

from dsec import api, disk_files
from dsec.commands import names
from dsec.commands.asking import ask
from dsec.commands.display import inert, print_json
from dsec.commands.entry import complain, group, warn
from dsec.commands.progress import ByteBar, wait_for_build
from dsec.commands.selection import json_option
from dsec.errors import InvalidRequest
from dsec.registry.credentials import find_credentials
from dsec.registry.reference import parse_reference
from dsec.stacks import FromArchive, FromFolder
from dsec.units import format_size
from libdsec.stacks.uploads import upload_file, upload_folder
from libdsec.submission import paths
from libdsec.transport.blocking import Connection

_REGISTRY_PREFIX = "docker://"
_SKOPEO_TRANSPORTS = ("oci", "oci-archive", "docker-archive")


@group("dimage")
def main() -> None:
    """Import, pack and remove images, workspaces and toolkits. A NAME may end in :TAG.

    \b
    Examples:
      dimage import docker://python:3.12 python
      dimage pack ./repo repo:v2 --at /workspace
      dsub --image python --workspace repo:v2 --wrap pytest
    """


@main.command("import")
@click.argument("source")
@click.argument("name")
@click.option("--tag", default="", metavar="TAG", help="Which image, if the archive has several.")
@names.project_option
@json_option
def import_(source: str, name: str, tag: str, project: str | None, as_json: bool) -> None:
    """Import an image, and name it. A name that exists is moved.

    SOURCE is docker://REF, an OCI layout, a `docker save` archive or a tarball of a root
    filesystem, compressed or not. With - the archive is read from standard input.

    \b
    Examples:
      dimage import docker://python:3.12 python
      dimage import rootfs.tar.gz debian:12
      docker save app | dimage import - app
    """
    with Connection() as connection:
        with ByteBar(delay_s=0) as bar:
            if source.startswith(_REGISTRY_PREFIX):
                if tag:
                    raise click.UsageError("--tag is for archives; write docker://REPOSITORY:TAG")
                registry = parse_reference(source).registry
                login = find_credentials(registry)
                request = api.Import(
                    project=project,
                    name=name,
                    source=source.removeprefix(_REGISTRY_PREFIX),
                    credentials={registry: login} if login else {},
                )
            else:
                upload = _upload_archive(connection, project, source, bar)
                request = api.Import(
                    project=project, name=name, source=FromArchive(upload=upload, tag=tag)
                )
            warnings = _build(connection, request, "Importing", bar)
        _print_result(connection, "Imported", request, warnings, as_json)


@main.command()
@click.argument("folder", metavar="DIR")
@click.argument("name")
@click.option("--at", default="/", metavar="PATH", help="Where its files appear. By default, /.")
@names.project_option
@json_option
def pack(folder: str, name: str, at: str, project: str | None, as_json: bool) -> None:
    """Pack a local folder as one layer, to use as a workspace or a toolkit.

    \b
    Examples:
      dimage pack ./tools tools:v2
      dimage pack ./repo repo --at /workspace
    """
    _import_folder(
        project, name, paths.host_folder(folder), paths.sandbox_path(at), "Pack", as_json
    )


@main.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, resolve_path=True))
@click.argument("name")
@names.project_option
@json_option
def disk(file: str, name: str, project: str | None, as_json: bool) -> None:
    """Import a bootable disk, raw or qcow2, as an image for full VMs.

    \b
    Example:
      dimage disk desktop.qcow2 desktop
    """
    if not os.path.isfile(file):
        raise InvalidRequest(f"{file} is not a regular file; copy it into one first")
    with open(file, "rb") as opened:
        disk_files.examine(opened.read(disk_files.SECTOR_BYTES), os.path.getsize(file), file)
    _import_folder(project, name, file, "/disk", "Import", as_json)


@main.command("list")
@click.option("-h", "--noheader", is_flag=True, help="Print only the names' lines.")
@names.project_option
@json_option
def list_(project: str | None, noheader: bool, as_json: bool) -> None:
    """List the project's names, and those that an admin shares with everyone.

    \b
    Example:
      dimage list --json
    """
    names.list_names(project, only_snapshots=False, as_json=as_json, show_headers=not noheader)


@main.command()
@click.argument("name")
@names.project_option
@json_option
def show(name: str, project: str | None, as_json: bool) -> None:
    """Show what a name stands for: its layers, and its defaults.

    \b
    Example:
      dimage show python:3.12
    """
    names.show_name(project, name, as_json)


@main.command()
@click.argument("removed", nargs=-1, required=True, metavar="NAME...")
@names.project_option
def rm(removed: tuple[str, ...], project: str | None) -> None:
    """Remove names. Jobs keep what they were submitted with, and `gc` frees the room.

    \b
    Example:
      dimage rm tools:v1 tools:v2
    """
    names.remove_names(project, removed, only_snapshots=False)


@main.command()
@click.argument("name")
@click.argument("to", metavar="PROJECT", callback=names.nonempty_project)
@click.option("--as", "new_name", default="", metavar="NAME", help="Its name there, if another.")
@names.project_option
def share(name: str, to: str, new_name: str, project: str | None) -> None:
    """Give PROJECT a name for what NAME stands for now. You must be in both projects.

    A name that exists there is moved. It does not follow later changes to NAME; share it again.

    \b
    Examples:
      dimage share -A lab/build task:v2 lab/solve
      dimage rm -A lab/solve task:v2
    """
    ask(api.SHARE, api.Sharing(project=project, name=name, to=to, new_name=new_name))


@main.command()
@json_option
def gc(as_json: bool) -> None:
    """Free the layers that no name, job or sandbox needs. For admins.

    \b
    Example:
      dimage rm tools:v1 && dimage gc
    """
    freed = ask(api.GC, api.Nothing())
    if as_json:
        print_json(freed)
        return
    layers, uploads = names.counted(freed.layers, "layer"), names.counted(freed.uploads, "upload")
    click.echo(f"Freed {format_size(freed.freed_bytes)}: {layers} and {uploads}")


def _import_folder(
    project: str | None, name: str, folder: str, at: str, verb: str, as_json: bool
) -> None:
    with Connection() as connection:
        with ByteBar(delay_s=0) as bar:
            upload = upload_folder(connection, project, folder, bar.report, warn)
            request = api.Import(
                project=project, name=name, source=FromFolder(upload=upload, at=at)
            )
            warnings = _build(connection, request, f"{verb}ing", bar)
        _print_result(connection, f"{verb}ed", request, warnings, as_json)


def _upload_archive(connection: Connection, project: str | None, source: str, bar: ByteBar) -> str:
    if os.path.isdir(source):
        if not any(os.path.exists(f"{source}/{mark}") for mark in ("oci-layout", "manifest.json")):
            raise InvalidRequest(f"{source} is not an OCI layout; `dimage pack` takes any folder")
        return upload_folder(connection, project, paths.host_folder(source), bar.report, warn)
    if source != "-" and not os.path.exists(source):
        raise InvalidRequest(f"there is no file {source}{_hint_for_missing(source)}")
    with ExitStack() as stack:
        file: IO[bytes] = (
            sys.stdin.buffer if source == "-" else stack.enter_context(open(source, "rb"))
        )
        if file.isatty():
            raise click.UsageError("pipe an archive in, or name its file")
        if not file.seekable():
            # It is read twice. /tmp is often in memory, where an image may not fit.
            room = os.environ.get("TMPDIR") or "/var/tmp"
            piped, file = file, stack.enter_context(tempfile.TemporaryFile(dir=room))
            shutil.copyfileobj(piped, file)
        return upload_file(connection, project, source, file, bar.report)


def _hint_for_missing(source: str) -> str:
    before, _, after = source.partition(":")
    if before in _SKOPEO_TRANSPORTS:
        return f"; leave out {before}:, and choose an image with --tag"
    if after and os.path.exists(before):
        return f"; write {before} --tag {after}"
    if source.startswith(("/", ".", "~")) or ".tar" in source or source.endswith(".tgz"):
        return ""
    return f"; for a registry, write {_REGISTRY_PREFIX}{source.rpartition('://')[2]}"


def _build(connection: Connection, request: api.Import, verb: str, bar: ByteBar) -> list[str]:
    build = connection.call(api.IMPORT, request)
    try:
        return wait_for_build(connection, build, verb, bar)
    except KeyboardInterrupt:
        complain("dimage", f"the cluster goes on, and will name it {request.name}")
        raise


def _print_result(
    connection: Connection, verb: str, request: api.Import, warnings: list[str], as_json: bool
) -> None:
    for warning in warnings:
        warn(warning)
    image = connection.call(api.IMAGE, api.ImageRef(project=request.project, name=request.name))
    if as_json:
        print_json(names.with_all_dropped(image))
    else:
        size = f"{names.counted(image.layer_count, 'layer')}, {format_size(image.size_bytes)}"
        place = {"toolkit": ", at /", "workspace": f", at {image.workdir}"}.get(image.kind, "")
        click.echo(inert(f"{verb} {image.name}: {size}{place}"))
