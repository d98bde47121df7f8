import subprocess
import sys

RENDER_ON_WORKER_THREADS = """
from gevent import monkey
monkey.patch_all()
import gevent
from playground.tokenization.chat import ChatTemplate

def render_text(text):
    gevent.get_hub()  # A contended lock does this too. gevent's `os.close` then defers.
    return ChatTemplate("{{ text }}", {"text": text}).render([], (), 100)[0]

print(*gevent.get_hub().threadpool.map(render_text, "abcdef"))
"""


def test_worker_threads_start_processes_under_monkey_patching():
    command = [sys.executable, "-c", RENDER_ON_WORKER_THREADS]
    assert subprocess.check_output(command, text=True, timeout=60) == "a b c d e f\n"


CLOSE_ON_A_WORKER_THREAD = """
from gevent import monkey
monkey.patch_all()
import gevent, os, psutil
from playground.runtime import threads

def count_leaked_descriptors():
    gevent.get_hub()
    initial_count = psutil.Process().num_fds()
    os.close(os.open(".", os.O_RDONLY))
    return psutil.Process().num_fds() - initial_count

threads.restore_native_close()
print(gevent.get_hub().threadpool.apply(count_leaked_descriptors))
"""


def test_worker_threads_close_descriptors_under_monkey_patching():
    command = [sys.executable, "-c", CLOSE_ON_A_WORKER_THREAD]
    assert subprocess.check_output(command, text=True, timeout=60) == "0\n"
