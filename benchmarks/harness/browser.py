"""Debian's Chromium, driven by Playwright. It can resolve no name, so it reaches only loopback."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.harness.packages import need_module, need_programs


@contextmanager
def chromium() -> Iterator[Any]:
    need_programs({"chromium": "chromium"})
    need_module("playwright", "playwright==1.66.1")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
        try:
            yield browser
        finally:
            browser.close()
