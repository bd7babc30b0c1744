"""A script that asks through pyslurm, and prints a record's fields as JSON. It has a process of its own because
libslurm ends the process that meets a bad configuration. It imports nothing of gitm's, so that it starts quickly.

Its arguments are the folder that holds pyslurm, then `jobs ID...` or `step JOB STEP`."""

import json
import math
import sys
from typing import Any


def _times(record: Any) -> dict[str, object]:
    limit_s = record.time_limit * 60 if isinstance(record.time_limit, int) else math.inf
    return {"time_limit_s": limit_s, "used_s": record.run_time or 0}


def _jobs(job_ids: list[str]) -> list[dict[str, object]]:
    import pyslurm

    found = []
    for job_id in job_ids:
        try:
            job = pyslurm.Job.load(int(job_id))
        except pyslurm.RPCError as error:
            if "Invalid job id" in str(error):
                continue
            raise
        if str(job.id) != job_id:
            sys.exit(f"pyslurm gave job {job.id} for {job_id}")
        name = f"{job.array_id}_{job.array_task_id or 0}" if job.array_id else job_id  # pyslurm gives None for 0
        found.append(
            {"id": job_id, "name": name, "uid": job.user_id, "state": job.state, "nodes": job.num_nodes}
            | {"is_preempted": bool(job.preempt_time), "account": job.account, "partition": job.partition}
            | {"qos": job.qos, "source": "pyslurm", **_times(job)}
        )
    return found


def _step(job_id: str, step_id: str) -> dict[str, object]:
    import pyslurm

    # Not JobStep.load: under stepmgr, Slurm answers a question about one step with all of them.
    return _times(pyslurm.JobSteps.load(int(job_id))[int(step_id)])


if __name__ == "__main__":
    folder, question, *arguments = sys.argv[1:]
    sys.path.append(folder)
    print(json.dumps(_jobs(arguments) if question == "jobs" else _step(*arguments)))
