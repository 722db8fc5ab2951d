"""What a fuzzer that follows the description seldom sends. None of it is the server's fault."""

from yarl import URL

QUERIES = [
    "/v1/tasks?since=0001-01-01T00:00:00%2B23:59",
    "/v1/tasks?until=9999-12-31T23:59:59-23:59",
    "/v1/tasks?since=0001-01-01T00:00:00",
    "/v1/tasks?until=9999-12-31T23:59:59",
    "/v1/tasks?since=1e300",
    *(f"/v1/{what}?cursor={'9' * 30}_1" for what in ("tasks", "sandboxes", "images")),
    *(f"/v1/{what}?cursor=%C2%B2_1" for what in ("tasks", "sandboxes", "images")),
    *(f"/v1/tasks?{field}=%ED%A0%80%FF%00" for field in ("users", "names", "labels", "columns")),
    f"/v1/tasks?ids=1_{'9' * 5000}",
    f"/v1/tasks?ids=1_[1-{'9' * 5000}]",
    "/v1/tasks?ids=1_[1-5:0]",
    "/v1/jobs/1/progress?wait_s=nan",
    f"/v1/jobs/{'9' * 5000}",
    f"/v1/jobs/1/tasks/{2**61}",
    f"/v1/jobs/1/tasks/0/output?attempt={2**61}",
    f"/v1/builds/{2**61}",
    "/v1/images/show?name=%ED%A0%80",
]
SUBMISSION = b'{"spec": {"name": "a", "script": "dHJ1ZQ==", "image": "host"%s}%s}'
SCHEDULE = b'{"cron": "%s", "time_zone": "%s", "submission": ' + SUBMISSION % (b"", b"") + b"}"
BODIES = [
    ("/v1/jobs", SUBMISSION % (b', "comment": "\\ud800"', b"")),
    ("/v1/jobs", SUBMISSION % (b', "array": "0"', b', "rows": [{"data": 1}]')),
    ("/v1/jobs", SUBMISSION % (b', "array": "0"', b', "rows": [{"data": {"\\ud800": 1e999}}]')),
    ("/v1/jobs", SUBMISSION % (b', "constraint": "%s"' % (b"(" * 1000), b"")),
    ("/v1/jobs/1/update", b'{"nice": %s}' % (b"9" * 5000)),
    ("/v1/jobs/1/update", b"[" * 100_000),
    ("/v1/sandboxes", b'{"specs": [], "sandboxes": [{"spec": 3, "key": "k"}]}'),
    *(("/v1/schedules", SCHEDULE % (b"@daily", zone)) for zone in (b"..", b"Europe", b"x" * 999)),
    *(("/v1/schedules", SCHEDULE % (c, b"UTC")) for c in (b"0 0 30 2 *", b"\\u00b2 * * * *")),
]
HEADERS = [{"Content-Encoding": "gzip"}, {"Content-Encoding": "deflate"}, {"Idempotency-Key": "é"}]


async def test_none_gets_a_server_error(rig):
    await rig.submit()
    requests = [
        *(("GET", target, None, {}) for target in QUERIES),
        *(("POST", target, body, {}) for target, body in BODIES),
        *(("POST", "/v1/jobs", SUBMISSION % (b"", b""), headers) for headers in HEADERS),
        ("GET", "/v1/tasks?columns=a", None, {}),
    ]
    failed = []
    for method, target, body, headers in requests:
        url = URL(f"http://controller{target}", encoded=True)
        headers = {**headers, "Connection": "close"}
        async with rig.session.request(method, url, data=body, headers=headers) as response:
            if response.status >= 500:
                failed.append((target[:80], body and body[:200], headers))
    assert failed == []
