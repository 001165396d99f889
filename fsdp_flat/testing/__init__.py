"""Run code on local ranks, and compare sharded training with the plain model.

Needs only torch, and a system with ``fork``. ::

    @distributed(world_size=[2, 3])
    def test_training():
        assert_matches_plain(make_model, loss, use_orig_params=True)
"""

from fsdp_flat.testing.launch import RankFailure, distributed, run
from fsdp_flat.testing.plain import assert_matches_plain, plain_backward

__all__ = ["RankFailure", "assert_matches_plain", "distributed", "plain_backward", "run"]
