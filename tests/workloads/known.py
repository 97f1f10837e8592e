"""Burns CPU under stacks that it writes down itself, from the interpreter's own frame objects.

    known.py TRUTH LIBRARY SECONDS [CASE...]

While a thread burns, it has the name of its case, so each sample says which stack it should have.
TRUTH gets a line for each: the name, then the frames from the root, all separated by semicolons.
LIBRARY is through.c.
"""

from __future__ import annotations

import asyncio
import ctypes
import gc
import os
import sys
import threading
import time
from types import CodeType, FunctionType
from typing import Any, Callable, Iterator

TRUTH: int = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
LIBRARY: ctypes.CDLL = ctypes.CDLL(sys.argv[2])
SECONDS: float = float(sys.argv[3])
NAMES: dict[CodeType, str] = {}


def qualified(code: CodeType) -> str:
    if hasattr(code, "co_qualname"):
        return code.co_qualname
    if code.co_filename.startswith("<"):
        return code.co_name
    if code not in NAMES:
        functions = [it for it in gc.get_referrers(code) if isinstance(it, FunctionType)]
        NAMES[code] = functions[0].__qualname__ if functions else code.co_name
    return NAMES[code]


def step(number: int) -> int:
    return number * number % 7


def burn(case: str, seconds: float = SECONDS, in_c: bool = False) -> None:
    frame, frames = sys._getframe(1), []
    while frame:
        frames.append(f"{qualified(frame.f_code)} ({frame.f_code.co_filename}:{frame.f_lineno})")
        frame = frame.f_back
    os.write(TRUTH, ";".join([case, *reversed(frames)]).encode() + b"\n")
    name, call = os.open("/proc/thread-self/comm", os.O_WRONLY), LIBRARY.into_kernel
    end = time.thread_time() + seconds
    os.write(name, case.encode())
    while time.thread_time() < end:
        call() if in_c else None
        for number in range(0 if in_c else 2000):
            step(number)
    os.write(name, b"between")
    os.close(name)


def decorated(function: Callable[..., None]) -> Callable[..., None]:
    def wrapper(*arguments: Any) -> None:
        function(*arguments)

    return wrapper


class Base:
    class Inner:
        def __init__(self, case: str | None) -> None:
            if case:
                burn(case)

    @decorated
    def method(self) -> None:
        # Often enough for the call to be specialized.
        for case in [None] * 200 + ["methods"]:
            Base.Inner(case)


class Derived(Base):
    def __del__(self) -> None:
        burn("destructor")


def methods() -> None:
    Derived().method()


def generators() -> None:
    def inner() -> Iterator[int]:
        yield 1
        burn("generators")

    def outer() -> Iterator[int]:
        yield from inner()

    list(outer())


def coroutines() -> None:
    async def leaf(case: str) -> None:
        await asyncio.sleep(0)
        burn(case)

    async def task(case: str) -> None:
        await leaf(case)

    async def both() -> None:
        await asyncio.gather(task("task"), leaf("other_task"))

    asyncio.run(both())


def callback() -> None:
    burn("callback")


def through_c() -> None:
    LIBRARY.through(ctypes.CFUNCTYPE(None)(callback))


def threads() -> None:
    """Two take turns with the GIL, one runs without it, and one was started by C."""

    def first() -> None:
        burn("first")

    def second() -> None:
        burn("second")

    def without_gil() -> None:
        burn("without_gil", in_c=True)

    def foreign() -> None:
        burn("foreign")

    started = [threading.Thread(target=target) for target in (first, second, without_gil)]
    for thread in started:
        thread.start()
    LIBRARY.in_thread(ctypes.CFUNCTYPE(None)(foreign))
    for thread in started:
        thread.join()


def forks() -> None:
    for worker in range(2):
        if os.fork() == 0:
            burn(f"worker{worker}")
            os._exit(0)
    os.wait()
    os.wait()


def recursion(depth: int = 900, case: str = "recursion") -> None:
    recursion(depth - 1, case) if depth else burn(case)


def too_deep() -> None:
    sys.setrecursionlimit(3000)
    recursion(2000, "too_deep")


def odd_text() -> None:
    """Characters of each width, and lines that are far apart, out of order and late in their table."""
    body = "".join(f"    a = {number}\n" for number in range(400)) + "\n" * 700
    source = f"def größe():\n{body}    λ(\n\n        a\n    )\ndef λ(a): burn('odd_text')\ngröße()"
    exec(compile(source, "<🐍>", "exec"), {"burn": burn})


def reuse() -> None:
    """Each function is freed before the next is made, with a name of the same length."""
    addresses = []
    for number in range(100, 200):
        scope: dict[str, Any] = {"burn": burn}
        source = "\n" * (number % 3) + f"def f{number}(): burn('reuse{number}', {SECONDS / 50})"
        exec(compile(source, f"<{number}>", "exec"), scope)
        addresses.append(id(scope[f"f{number}"].__code__))
        scope[f"f{number}"]()
        scope.clear()
    assert len(set(addresses)) < 90, "few addresses were reused"


CASES = "methods generators coroutines through_c threads forks recursion too_deep odd_text reuse"
# A process has no Python frames until the agent has seen it.
while time.process_time() < 0.5:
    step(0)
for chosen in sys.argv[4:] or CASES.split():
    globals()[chosen]()
