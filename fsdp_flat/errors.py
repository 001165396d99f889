"""The exceptions that a job may want to tell apart. All are `RuntimeError`s."""


class RankError(RuntimeError):
    """The ranks could not complete an operation together."""


class OutOfStepError(RankError):
    """The ranks did different things. Every rank gets it, and they may start afresh afterwards."""


class RankLostError(RankError):
    """A rank died or did not come in time. Its process group is of no more use."""


class ShardedError(RuntimeError):
    """A parameter was used as a whole while this rank holds only its shard."""
