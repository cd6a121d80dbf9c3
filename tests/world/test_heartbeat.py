import threading

from pytest_zero3.world.worker.waits import read_stacks, scratch_file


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
