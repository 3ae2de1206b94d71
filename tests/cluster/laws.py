"""Both hosts run this, with the settings of some jobs as JSON."""

import json
import sys

from harness import assert_agree, losses, stop_at
from teams import Step, resume, train

from tunery.devices.distributed.launch import on_every_process
from tunery.devices.team import Team
from tunery.models.backends import PADDED


def check(team):
    assert (team.hosts, team.neighbours) == (["first", "second"], 1)
    for name, settings in json.loads(sys.argv[1]).items():
        alone = Step(Team(), settings)
        with alone.executor.network.taking(PADDED):
            expected = alone.gradient(alone.examples, micro_batch_tokens=1)
        for shard in (False, True):
            step = Step(team, settings | {"shard": shard})
            for tokens in (10**6, 1):
                found = step.gradient(alone.examples, micro_batch_tokens=tokens)
                if team.leads:
                    assert_agree(found, expected)
            job = settings | {"shard": shard, "steps": 3, "batch_size": 4, "lr": 1e-3}
            unbroken = train(team, **job, out=f"{name}-{shard}")
            stopped = train(team, **job, out=f"{name}-{shard}-stopped", callbacks=[stop_at(2)])
            assert losses(resume(team, stopped.path, shard=shard)) == losses(unbroken)


on_every_process(check, "cpu")
