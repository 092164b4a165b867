"""When the threads that write results run their tasks."""

import threading

import pytest

from pano_models.io.overlap import BackgroundWriter


def test_tasks_are_held_and_then_run_together():
    barrier, done = threading.Barrier(3, timeout=60), []

    def meet(name):
        barrier.wait()
        done.append(name)

    with BackgroundWriter(3) as writer:
        writer.run(meet, "a")
        writer.run(meet, "b")
        assert barrier.n_waiting == 0
        writer.run(meet, "c")
        assert sorted(done) == ["a", "b", "c"]
        writer.run(done.append, "d")
    assert done[3:] == ["d"]


def test_a_large_image_is_not_held():
    started = threading.Event()
    with BackgroundWriter(8) as writer:
        writer.run(started.set, pixels=8192 * 4096)
        assert started.wait(60)


def test_an_interrupted_run_keeps_what_was_held():
    done = []

    def interrupted():
        with BackgroundWriter(2) as writer:
            writer.run(done.append, "a")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert done == ["a"]


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_tasks_error_is_raised(threads):
    def failing():
        with BackgroundWriter(threads) as writer:
            writer.run(int, "1")
            writer.run(int, "one")

    with pytest.raises(ValueError, match="one"):
        failing()
