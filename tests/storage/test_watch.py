import threading

from adloom.storage import watch
from adloom.storage.watch import Refreshed


def test_the_last_value_stands_while_a_read_hangs_or_fails(monkeypatch, caplog):
    monkeypatch.setattr(watch, "_PATIENCE_S", 0.01)
    answering, answers = threading.Event(), [1, OSError("timed out"), 2]

    def read():
        answering.wait()
        if isinstance(answer := answers.pop(0) if len(answers) > 1 else answers[0], OSError):
            raise answer
        return answer

    answering.set()
    value = Refreshed("news", read, 0)
    answering.clear()
    threads = threading.active_count()
    assert [value.get() for _ in range(5)] == [1] * 5
    assert threading.active_count() <= threads + 1
    answering.set()
    while value.get() != 2:
        pass
    assert "Could not look for news in data_dir: timed out" in caplog.text
