"""How many workers a Ray cluster has room for, and whether it has lost one's node.

Ray Train's own elastic policy waits without end for its least number of workers.
"""

from __future__ import annotations

from typing import Collection, Mapping

from multigpu_tf.distributed._ray import import_ray

# How long to wait for more workers, once the least number has room.
_GRACE_SECONDS = 5.0


def room_for(resources: Mapping[str, int], least: int, most: int, timeout: float) -> int:
    """Reserves each worker's ``resources`` on trial, as Ray's own account of them lags."""
    ray = import_ray()
    trials = [ray.util.placement_group([dict(resources)]) for _ in range(most)]
    try:
        promises = [trial.ready() for trial in trials]
        ready, _ = ray.wait(promises, num_returns=least, timeout=timeout)
        if len(ready) < least:
            raise RuntimeError(
                f"after {timeout:g} s the cluster has room for {len(ready)} worker(s) of "
                f"{dict(resources)}, and the least is {least}"
            )
        return len(ray.wait(promises, num_returns=most, timeout=_GRACE_SECONDS)[0])
    finally:
        for trial in trials:
            ray.util.remove_placement_group(trial)


def has_lost_a_node(error: Exception, nodes: Collection[str], timeout: float) -> bool:
    """Asks each node to run something, as Ray lists a dead one as alive for a while."""
    ray = import_ray()
    if isinstance(error, getattr(ray.train, "PreemptionError", ())):
        return True
    only_on = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    answer = ray.remote(num_cpus=0, max_retries=0)(lambda: None)
    answers = [answer.options(scheduling_strategy=only_on(n, soft=False)).remote() for n in nodes]
    try:
        ray.get(answers, timeout=timeout)
    except ray.exceptions.RayError:
        return True
    return False
