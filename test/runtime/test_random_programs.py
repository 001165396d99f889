"""Random programs, each on ranks of its own.

For a long run: FSDP_FLAT_EXAMPLES=1000 FSDP_FLAT_SEED=1 pytest test/test_random_programs.py
"""

import os

import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from random_programs import assert_case_matches_plain, cases

from fsdp_flat.testing import run

EXAMPLES = int(os.environ.get("FSDP_FLAT_EXAMPLES", 20))
SEED = int(os.environ.get("FSDP_FLAT_SEED", 0))


@seed(SEED)
@settings(max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(case=cases, world_size=st.sampled_from([2, 3, 4, 1]))
def test_any_program_matches_the_plain_model(case, world_size):
    # Hybrid strategies shard within a host, so four ranks stand for two hosts.
    hosts = {"LOCAL_WORLD_SIZE": "2"} if world_size == 4 else None
    run(lambda: assert_case_matches_plain(torch.device("cpu"), **case), world_size, timeout=30, env=hosts)
