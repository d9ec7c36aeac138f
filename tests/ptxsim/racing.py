"""A pytest plugin under which the simulator's threads do not keep in step, so that a missing barrier shows.

    QD_TEST_BACKENDS=cuda python -m pytest -p tests.ptxsim.racing tests/simt

A GPU promises no order between threads, not even within a warp. Here the threads form three teams, each with lanes of
every warp. A team runs until it must wait for another, at a barrier, a shuffle, a vote or a polling loop.
"""

from . import scheduler

_TEAMS = 3
_in_step = scheduler._branch


def _branch(block, threads):
    for (priority, successor), group in _in_step(block, threads):
        teams = group.lanes % _TEAMS
        for team in range(_TEAMS):
            if (is_member := teams == team).any():
                yield ((team, *priority), successor), group.subset(is_member, successor.reads)


scheduler._branch = _branch
