"""What a real launcher starts. Each rank leaves a file in the folder that its argument names."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

from multigpu_tf import distributed
from multigpu_tf.distributed import _gpus
from tests.distributed.test_closed import from_outside


def main(folder):
    with mock.patch.object(_gpus, "claim", wraps=_gpus.claim) as claim:
        with distributed.join(timeout=120) as group:
            report = dict(
                rank=group.rank,
                local_rank=group.local_rank,
                size=group.size,
                folders=group._allgather_object(folder),
                is_open=group.size > 1 and from_outside(),
                gpu_towers=sum("GPU" in device for device in group.devices),
            )
    # Which of the launcher's GPUs this rank would take, even where TensorFlow finds none.
    seen = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")
    if "SLURM_GPUS_ON_NODE" in os.environ:
        report["gpus"] = [seen[n] for n in _gpus.own_gpus(len(seen), *claim.call_args[0])]
    Path(folder, f"{os.getpid()}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
