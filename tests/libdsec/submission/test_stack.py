import json
from pathlib import Path

import pytest

from libdsec.submission import build_submission

pytestmark = pytest.mark.filterwarnings("error")


def test_a_workspace_or_a_toolkit_seals_the_job(folder):
    (folder / "repo").mkdir()
    spec = build_submission(wrap="true", workspace="repo", toolkit=["repo:latest", "./repo"]).spec
    assert (spec.image, spec.workspace) == ("host", str(folder / "repo"))
    assert spec.toolkits == ("repo:latest", str(folder / "repo"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workspace": "./gone"}, "--workspace: ./gone: No such file"),
        ({"toolkit": Path("gone")}, "--toolkit: gone: No such file"),
        ({"workspace": "/dev/null"}, "is not a folder"),
        ({"workspace": ""}, "the value is empty"),
        ({"image": "./root.tar"}, "dimage import"),
        ({"snapshot": "built"}, "--snapshot needs a sealed job; add --image"),
        ({"allow_snapshot": True}, "--allow-snapshot needs a sealed job"),
        ({"toolkit": "tools", "host_job": True}, "exclude each other"),
        ({"image": "python:{version}"}, "--image names a column, so it needs a --manifest"),
    ],
)
def test_a_stack_that_makes_no_sense_is_refused(refusal, options, message):
    assert message in refusal(**options)


def test_columns_give_each_row_its_own_stack(folder):
    (folder / "data/repos/a").mkdir(parents=True)
    (folder / "data/rows.jsonl").write_text(
        '{"id": "a", "v": 3.10, "kits": ["x", "y"]}\n{"id": "a", "v": "1.0", "kits": "z"}\n'
    )
    submission = build_submission(
        wrap="true",
        manifest="data/rows.jsonl",
        image="base:{v}",
        workspace="repos/{id}",
        toolkit=["first", "{kits}", "last"],
        snapshot="{id}:{v}",
    )
    repository = str(folder / "data/repos/a")
    assert [(r.image, r.workspace, r.toolkits, r.snapshot) for r in submission.rows] == [
        ("base:3.10", repository, ("first", "x", "y", "last"), "a:3.10"),
        ("base:1.0", repository, ("first", "z", "last"), "a:1.0"),
    ]


def test_a_row_may_have_no_workspace():
    with pytest.warns(UserWarning, match="rows whose 'w' is empty get no workspace"):
        submission = build_submission(
            wrap="true", manifest=[{"w": "repo"}, {"w": None}, {"w": ""}], workspace="{w}"
        )
    assert submission.spec.workspace is None
    assert [row.workspace for row in submission.rows] == ["repo", None, None]


@pytest.mark.parametrize(
    ("options", "last_row", "message"),
    [
        ({"image": "{x}"}, {"x": ""}, "--image {x}: the column 'x' is empty"),
        ({"image": "{x}"}, {"x": {"a": 1}}, "--image {x}: the column 'x' holds neither"),
        ({"workspace": "{x}"}, {"x": "./gone"}, "--workspace {x}: ./gone: No such file"),
        ({"workspace": "./{x}"}, {"x": None}, "--workspace ./{x}: the column 'x' is empty"),
        ({"toolkit": "{x}"}, {"y": "a"}, "there is no column 'x'"),
        ({"snapshot": "{x}"}, {"x": "a"}, "--snapshot {x}: an earlier row has the name 'a'"),
    ],
)
def test_a_bad_cell_is_named_by_its_line(folder, refusal, options, last_row, message):
    (folder / "a").mkdir()
    (folder / "rows.jsonl").write_text(f'{{"x": "a"}}\n\n{json.dumps(last_row)}\n')
    assert f"rows.jsonl line 3: {message}" in refusal(manifest="rows.jsonl", **options)
