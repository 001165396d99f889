"""Checks that all ranks wrap the same model with the same options, and names the first difference."""

import hashlib
import itertools

import torch

from .._comm import Group
from .._comm.options import Options
from .survey import UnitSurvey

_last_model_number = 0


def compare_ranks(
    groups: list[Group],
    surveys: list[UnitSurvey],
    options: list[Options],
    device: torch.device,
    ignores: bool,
) -> int:
    """Refuse ranks whose models or options differ. Returns a number for the model that they share.

    Ranks may ignore different modules, which shifts the names of the rest. So if any rank `ignores`
    something, parameters are compared by their places.
    """
    global _last_model_number
    for group in groups:
        ignores = bool(group.channel.agree("wrapped a model", bits=int(ignores)).bits)
    compared = _facts(surveys, options, device, named=not ignores)
    digest, problem = hashlib.sha256("\n".join(compared).encode()).digest(), None
    for group in groups:  # each group passes on what the one before has found
        said = group.channel.agree("wrapped a model", value=(digest, _last_model_number, problem)).values
        _last_model_number = max(number for _, number, _ in said)
        problem = min((found for _, _, found in said if found), default=None)
        if problem is None and len({each for each, _, _ in said}) > 1:
            problem = _first_difference(group, _facts(surveys, options, device, named=True))
    if problem is not None:
        raise ValueError(
            f"The ranks differ: {problem}. All ranks must wrap the same model with the same options."
        )
    _last_model_number += 1
    return _last_model_number


def _facts(surveys: list[UnitSurvey], options: list[Options], device: torch.device, named: bool) -> list[str]:
    """All that ranks must agree on, in words. Causes come before their effects."""
    facts = [f"a model on {device.type}"]
    for unit, each in zip(surveys[::-1], options[::-1], strict=True):
        where = f"the unit `{unit.name}`" if unit.name else "the root unit"
        if each is not options[-1] or not unit.name:
            facts += [f"{name}={value} for {where}" for name, value in each.shared().items()]
    facts += [f"an auto_wrap_policy that makes {len(surveys)} units"]
    for unit in surveys:
        facts.append(f"a unit that wraps `{unit.name or 'the root'}`")
        for claim in unit.own:
            kind = "trainable" if claim.param.requires_grad else "frozen"
            form = f"shape {tuple(claim.param.shape)}, dtype {claim.param.dtype}"
            facts.append(f"a {kind} parameter `{claim.name if named else ''}` of {form}")
        facts += [f"a tied parameter `{claim.name if named else ''}`" for claim in unit.borrowed]
    return facts


def _first_difference(group: Group, facts: list[str]) -> str:
    said = group.channel.agree("described its model", value="\n".join(facts)).values
    first, second = sorted(said, key=lambda text: said[text] & -said[text])[:2]
    pairs = itertools.zip_longest(first.split("\n"), second.split("\n"), fillvalue="no more parameters")
    one, other = next(pair for pair in pairs if pair[0] != pair[1])
    name = group.channel.name_ranks
    return f"on {name(said[first])} there is {one}, but on {name(said[second])} there is {other}"
