"""Runs a module of CPython's own tests, and writes the result of every case to a file.

usage: run_cpython_suite.py RESULTS MODULE

CPython's runner reports only totals and failures, which would hide a case that is skipped on one
side alone. Each line of RESULTS is a case, a tab and its result.
"""

import faulthandler
import importlib
import signal
import socket
import sys
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

# A case that hangs ends the run, with every thread's stack on standard error.
CASE_SECONDS = 150


class Recorder(unittest.TextTestResult):
    """Remembers which cases began, since unittest keeps no list of those that passed."""

    began: ClassVar[list[str]] = []

    def startTest(self, test: unittest.TestCase) -> None:
        self.began.append(test.id())
        faulthandler.dump_traceback_later(CASE_SECONDS, exit=True, file=2)
        super().startTest(test)


def lines(result: unittest.TestResult) -> Iterator[str]:
    # These also name subtests, and the set-up of classes and modules.
    others = [(case.id(), "error") for case, _ in result.errors]
    others += [(case.id(), "failed") for case, _ in result.failures]
    others += [(case.id(), f"skipped: {why!r}") for case, why in result.skipped]
    others += [(case.id(), "failed as expected") for case, _ in result.expectedFailures]
    others += [(case.id(), "passed unexpectedly") for case in result.unexpectedSuccesses]
    named = {case for case, _ in others}
    passed = [(case, "passed") for case in Recorder.began if case not in named]
    # A case with two threads may report its error from one or from both.
    for case, outcome in sorted({*passed, *others}):
        yield f"{case}\t{outcome}\n"


def keep_to_loopback(module: str) -> None:
    # test_socketserver asks for the network, though it only calls itself. The others mean the
    # Internet by it.
    resources = ["network"] if module == "test_socketserver" else []
    vars(importlib.import_module("test.support"))["use_resources"] = resources
    # In a virtual machine, test_socket would otherwise call the hypervisor over vsock.
    vars(socket).pop("IOCTL_VM_SOCKETS_GET_LOCAL_CID", None)


def main() -> None:
    # A shell ignores it in background jobs, and some cases then wait for it for ever.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    results, module = sys.argv[1:]
    faulthandler.enable()
    keep_to_loopback(module)
    try:
        suite = unittest.defaultTestLoader.loadTestsFromName(f"test.{module}")
    except unittest.SkipTest as why:
        Path(results).write_text(f"test.{module}\tskipped: {str(why)!r}\n")
        return
    # The type of a result's stream is private to unittest.
    recorder: Any = Recorder
    result = unittest.TextTestRunner(verbosity=2, resultclass=recorder).run(suite)
    Path(results).write_text("".join(lines(result)), errors="backslashreplace")


if __name__ == "__main__":
    main()
