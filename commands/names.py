"""What `dimage` and `dsnap` do alike with names: list, show and remove them."""

import click
import msgspec

from dsec import api
from dsec.commands.asking import ask, pages
from dsec.commands.display import inert, print_fields, print_json, print_json_list, print_table
from dsec.stacks import Dropped
from dsec.units import format_size
from libdsec.transport.blocking import Connection


def nonempty_project(
    context: click.Context, parameter: click.Parameter, value: str | None
) -> str | None:
    """An unset shell variable must not stand for the default project."""
    if value == "":
        raise click.UsageError("PROJECT is empty")
    return value


project_option = click.option(
    "-A",
    "--account",
    "project",
    metavar="PROJECT",
    callback=nonempty_project,
    help="The project whose names these are. By default, yours.",
)


def list_names(
    project: str | None, *, only_snapshots: bool, as_json: bool, show_headers: bool
) -> None:
    with Connection() as connection:
        query = api.ImageQuery(project=project, snapshots=only_snapshots or None)
        names = (each for page in pages(connection, api.IMAGES, query) for each in page.images)
        if as_json:
            print_json_list(names)
            return
        origin = "TASK" if only_snapshots else "SOURCE"
        titles = ("NAME", "KIND", "LAYERS", "SIZE", "CREATED", "USER", origin)
        rows = (
            [
                *(each.name, each.kind, each.layer_count, format_size(each.size_bytes)),
                *(each.created_at, each.user, each.task if only_snapshots else each.source),
            ]
            for each in names
        )
        print_table(titles, rows, show_headers=show_headers)


def show_name(project: str | None, name: str, as_json: bool) -> None:
    image = ask(api.IMAGE, api.ImageRef(project=project, name=name))
    if as_json:
        print_json(with_all_dropped(image))
        return
    stored, lacking = format_size(image.stored_bytes), counted(image.missing_chunks, "chunk")
    print_fields(
        {
            "Name": image.name,
            "Kind": image.kind,
            "Project": f"{image.project}, shared with everyone" if image.public else image.project,
            "Shared from": image.shared_from,
            "Named by": image.user,
            "Source": f"snapshot of task {image.task}" if image.task else image.source,
            "Created": image.created_at,
            "Digest": image.digest,
            "Size": f"{format_size(image.size_bytes)}, {stored} in the store",
            "Shared": f"{format_size(image.shared_bytes)} of that, with other names",
            "Missing": f"{lacking} from the store" if image.missing_chunks else None,
            "Lies on": "the host image" if image.on_host else None,
            "Folder": image.workdir,
            "Runs as": image.run_as if image.kind == "image" else None,
        }
    )
    if image.env:
        print("\nEnvironment:")
        for variable, value in image.env.items():
            print(inert(f"  {variable}={value}"))
    print()
    layers = [(layer.digest, format_size(layer.size_bytes)) for layer in image.layers]
    print_table(("LAYER, FROM THE BOTTOM", "SIZE"), layers)
    if image.dropped.count:
        print()
        print_dropped(image.dropped)


def with_all_dropped(report: api.ImageDetail | api.SnapshotInfo) -> dict[str, object]:
    """For JSON, where every field is present even if nothing was dropped."""
    return msgspec.structs.asdict(report) | {"dropped": msgspec.structs.asdict(report.dropped)}


def print_dropped(dropped: Dropped) -> None:
    print(f"Dropped {counted(dropped.count, 'file')}:")
    for path, reason in dropped.paths.items():
        print(inert(f"  {path} ({reason})"))
    if dropped.count > len(dropped.paths):
        print("  and the rest, which are not listed")


def remove_names(project: str | None, names: tuple[str, ...], *, only_snapshots: bool) -> None:
    request = api.Removal(project=project, names=names, only_snapshots=only_snapshots)
    ask(api.REMOVE, request)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
