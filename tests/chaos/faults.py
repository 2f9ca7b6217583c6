"""The faults. Each strikes, lasts for as long as it must, and says whether it found its target."""

import contextlib
import signal

import psutil
from redis import Redis


def _busy_worker(scene, random):
    busy = [worker for worker in scene.workers() if worker.tasks()]
    return random.choice(busy) if busy else None


def kill_a_task(scene, random):
    tasks = [task for worker in scene.workers() for task in worker.tasks()]
    with contextlib.suppress(psutil.NoSuchProcess, IndexError):
        random.choice(tasks).kill()
        return True
    return False


def kill_a_worker(scene, random):
    if worker := _busy_worker(scene, random):
        worker.kill()
    return worker is not None


def kill_all_workers(scene, random):
    for worker in scene.workers():
        worker.kill()
    return True


def stop_a_worker(scene, random):
    if worker := _busy_worker(scene, random):
        worker.signal(signal.SIGTERM)
        assert worker.process.wait(60) == 0
    return worker is not None


def freeze_a_worker(scene, random):
    """Its tasks may freeze with it, or run on unwatched."""
    if worker := _busy_worker(scene, random):
        random.choice([worker.signal, worker.signal_all])(signal.SIGSTOP)
        scene.outlast(scene.lease * random.uniform(0.8, 1.3))
        scene.thaw(worker)
    return worker is not None


def kill_the_coordinator(scene, random):
    scene.cluster.coordinator.kill()
    scene.cluster.start_coordinator()
    return True


def kill_the_reducer(scene, random):
    scene.reducer.kill()
    return True


def restart_redis(scene, random):
    scene.redis.restart()
    return True


def flush_redis(scene, random):
    with Redis.from_url(scene.redis.url) as server:
        return server.flushall()


def cut_every_connection(scene, random):
    scene.front.cut_all()
    scene.wire.cut_all()
    return True


def lose_a_reply_from_redis(scene, random):
    return scene.wire.strike(lambda request: b"XADD" in request, cut=True).wait(1)


def lose_a_reply_from_the_coordinator(scene, random):
    return scene.front.strike(lambda request: b"PUT /v1/tasks" in request, cut=True).wait(1)


def answer_502(scene, random):
    scene.front.answer_502()
    scene.outlast(scene.lease * random.uniform(0, 1.3))
    scene.front.mend()
    return True


FAULTS = [
    kill_a_task,
    kill_a_task,
    kill_the_reducer,
    kill_a_worker,
    kill_all_workers,
    stop_a_worker,
    freeze_a_worker,
    kill_the_coordinator,
    restart_redis,
    flush_redis,
    cut_every_connection,
    lose_a_reply_from_redis,
    lose_a_reply_from_the_coordinator,
    answer_502,
]
