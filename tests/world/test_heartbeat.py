import subprocess
import sys
import threading

from pytest_zero3.world.worker.waits import read_stacks, scratch_file

NATIVE_THREADS = """
import ctypes, gc, os, threading, time
from pytest_zero3.world.worker.waits import read_stacks, scratch_file

libc = ctypes.CDLL(None)
enter_python = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda _: None)

def start_native_threads():
    thread = ctypes.c_void_p()
    while True:
        libc.pthread_create(ctypes.byref(thread), None, enter_python, None)
        libc.pthread_join(thread, None)

def start_python_threads():
    while True:
        (thread := threading.Thread(target=int)).start()
        thread.join()

for target in (start_native_threads, start_native_threads, start_python_threads):
    threading.Thread(target=target, daemon=True).start()
scratch, end = scratch_file(), time.monotonic() + 5
while time.monotonic() < end:
    assert threading.get_ident() in read_stacks(scratch)
    time.sleep(1e-5)
os._exit(not gc.isenabled())
"""


def test_another_threads_stack_is_read_outermost_first():
    inside, leave = threading.Event(), threading.Event()
    source = "def outer():\n    größe()\ndef größe():\n    inside.set()\n    leave.wait()"
    names = {"inside": inside, "leave": leave}
    exec(compile(source, "/tëst/a b.py", "exec"), names)
    (thread := threading.Thread(target=names["outer"])).start()
    inside.wait()
    with scratch_file() as scratch:
        read_stacks(scratch)
        stack = read_stacks(scratch)[thread.ident]
    leave.set()
    own = [frame for frame in stack if frame.filename == "/tëst/a b.py"]
    assert [frame.name for frame in own] == ["outer", "größe"]
    assert own[0].lineno == 2
    assert __file__ not in [frame.filename for frame in stack]


def test_reading_stacks_survives_threads_that_enter_python_meanwhile():
    assert subprocess.run([sys.executable, "-c", NATIVE_THREADS], timeout=120).returncode == 0
