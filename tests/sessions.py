"""Real pytest sessions in subprocesses. A launch takes seconds, so tests share them."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
import uuid

import psutil

TAG = "ZERO3_TEST_SESSION"


class Session:
    """``pytest ARGS`` over the given files, started at once. ``prefix`` is a command to run it."""

    def __init__(self, folder, *args, files=None, report="report.json", env=None, prefix=()):
        for name, text in (files or {}).items():
            (folder / name).write_text(textwrap.dedent(text))
        self.folder, self._report, self._tag = folder, folder / report, uuid.uuid4().hex
        self._log = folder / f"{self._tag}.log"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [
                    *prefix,
                    *(sys.executable, "-m", "pytest", f"--zero-report={report}"),
                    *(f"--basetemp={folder / ('tmp-' + report)}", *map(str, args)),
                ],
                cwd=folder,
                env=inherited | {TAG: self._tag, "COLUMNS": "200"} | (env or {}),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                # A shell ignores SIGINT in what it runs in the background, and that is inherited.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def wait(self, typed=b""):
        try:
            self.process.communicate(typed, timeout=900)
        finally:
            self.process.kill()
        self.status, self.output = self.process.returncode, self._log.read_text()
        print(self.output)
        if self._report.exists():
            self.report = json.loads(self._report.read_text())
        return self

    def __getitem__(self, scenario):
        (test,) = [test for test in self.report["tests"] if test["scenario"] == scenario]
        return test

    def outcomes(self):
        return {test["scenario"]: test["outcome"] for test in self.report["tests"]}

    def failure(self, scenario):
        return self[scenario]["failure"]["text"]

    def processes(self):
        """Every live process that this session started, wherever it has been reparented to."""
        return [
            process
            for process in psutil.process_iter(["environ", "status"])
            if (process.info["environ"] or {}).get(TAG) == self._tag
            and process.info["status"] != psutil.STATUS_ZOMBIE
        ]


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
