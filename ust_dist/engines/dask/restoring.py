"""Brings an object to the successor of its engine. It is moved if its workers are all there, and else rebuilt."""

import uuid
from typing import Any, cast

from ust_dist.engines.base import Engine
from ust_dist.engines.dask import moving, recipes
from ust_dist.engines.dask.forwarding import ForwardedCall
from ust_dist.engines.dask.proxy import Proxy
from ust_dist.errors import EngineError
from ust_dist.linalg import loading
from ust_dist.linalg.matrix import TensorInfo


def restore(proxy: Proxy, successor: Engine) -> None:
    """Makes the proxy stand for the same object on the successor. It is left as it was if that fails."""
    can_only_be_rebuilt = proxy.recipe is not None and proxy.noun not in moving.MOVABLE_NOUNS
    if proxy.remote.streams.lost or can_only_be_rebuilt:
        restored = _rebuilt(proxy, successor)
    else:
        restored = _moved(proxy, successor)
    assert isinstance(restored, Proxy)
    proxy.info = restored.info
    proxy.remote = restored.remote


def _rebuilt(proxy: Proxy, successor: Engine) -> object:
    proxy.require_rebuildable()
    if proxy.recipe:
        return recipes.replay(proxy.recipe, successor)
    if isinstance(proxy.info, TensorInfo):
        return successor.run(loading.reload, successor.comm, proxy.info)
    assert proxy.recovery_copy is not None
    return recipes.replay(proxy.recovery_copy, successor)


def _moved(proxy: Proxy, successor: Engine) -> object:
    if proxy.noun not in moving.MOVABLE_NOUNS:
        raise EngineError(
            f"The Dask cluster has gained workers, which its tensors now use, but the {proxy.noun} cannot move to "
            "those. Build that again."
        )
    old = proxy.remote.engine
    token = uuid.uuid4().hex
    call = ForwardedCall(moving.set_aside, (old.comm, proxy, token, proxy.is_dealt_evenly))
    _kept_until_the_end, empty = cast(Any, call.run(old, proxy.remote.streams))
    ranks = {address: rank for rank, address in enumerate(old.addresses)}
    old_ranks = [ranks.get(address) for address in successor.addresses]
    return successor.run(moving.take_over, successor.comm, token, old_ranks, empty)
