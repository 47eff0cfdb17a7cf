"""Gloo ranks that stay alive between calls, since a process's first job takes several times as long as its next."""

import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import traceback

import cases
import forked_ranks
import torch.distributed as dist

CALLS = 60  # The frameworks never free the process groups that they make, so ranks are replaced after so many calls.
TIMEOUT = 180


def _serve(rank, world_size, store, pipe):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_SIZE=str(world_size))
    gc.freeze()  # DeepSpeed collects garbage often, and each time would walk all that the imports made.
    with cases.process_group(rank, world_size, dist.FileStore(store, world_size)):
        while True:
            function, args = pipe.recv()
            try:
                reply = None, function(*args)
            except BaseException:  # DCP's errors are not Exceptions.
                reply = f"rank {rank} of {world_size}: {traceback.format_exc()}", None
            # The pipe's own pickler would pass tensors through shared memory.
            pipe.send_bytes(pickle.dumps(reply))


class _World:
    def __init__(self, size):
        imports = [name for name in forked_ranks.SLOW_IMPORTS if name.split(".")[0] in sys.modules]
        multiprocessing.set_forkserver_preload(imports)
        context = multiprocessing.get_context("forkserver")
        self.folder = tempfile.TemporaryDirectory()
        self.calls, self.pipes, self.processes = 0, [], []
        for rank in range(size):
            near, far = context.Pipe()
            process = context.Process(target=_serve, args=(rank, size, f"{self.folder.name}/store", far), daemon=True)
            process.start()
            far.close()
            self.pipes.append(near)
            self.processes.append(process)

    def call(self, function, args):
        self.calls += 1
        for pipe in self.pipes:
            pipe.send((function, args))
        results = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT)
            assert ready, "the ranks hang"
            error, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
            if error:
                raise RuntimeError(error)
        return results[self.pipes[0]]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


class Ranks:
    def __init__(self):
        self.worlds = {}

    def call(self, world_size, function, *args):
        """Call function(*args) on each rank, and return the result of rank 0. Ranks that fail are not used again."""
        world = self.worlds.pop(world_size, None) or _World(world_size)
        try:
            result = world.call(function, args)
        except BaseException:
            world.close()
            raise
        if world.calls < CALLS:
            self.worlds[world_size] = world
        else:
            world.close()
        return result

    def close(self):
        while self.worlds:
            self.worlds.popitem()[1].close()
