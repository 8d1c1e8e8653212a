"""One sparse block in a device's memory, and its products as launches."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ust_dist.devices.base import Device, DeviceArray, Gpu
from ust_dist.emit.frontend import KernelCall
from ust_dist.emit.ir import WORD
from ust_dist.emit.lowering.asymmetry import hash_asymmetry
from ust_dist.emit.lowering.entries import stored_slots
from ust_dist.emit.product import Operation
from ust_dist.linalg import division
from ust_dist.linalg.block_kernels import BlockKernels, BlockProduct, scaling_kernel
from ust_dist.linalg.plan import Launch, Placeholder
from ust_dist.linalg.worker import Worker
from ust_dist.tensor.packing import fits_in_place, with_values
from ust_dist.tensor.storage import Storage
from ust_dist.tensor.types import Array, DType

DenseOperand = Placeholder | DeviceArray
"""A dense array of a launch: a fixed one, or one whose address is given later."""
Factor = Placeholder | complex


@dataclass(frozen=True)
class Operands:
    """The arrays and factors of y = alpha * op(A) x + beta * y."""

    x: DenseOperand
    y: DenseOperand
    alpha: Factor = 1
    beta: Factor = 0
    w: DenseOperand | None = None
    """The array with which a product takes the inner product of its result, if it takes one."""
    dots: DeviceArray | None = None
    """Where it writes the terms of that."""


def bind_scaling(worker: Worker, operation: Operation, y: DenseOperand, size: int, beta: Factor) -> list[Launch]:
    """The launch, if one is needed, that prepares y for terms to be added to it."""
    if not size or beta == 1:
        return []
    return [worker.bind_elementwise(scaling_kernel(operation), {"y": _sized(y, size), "beta": beta}, size)]


def _sized(array: DenseOperand, size: int) -> DenseOperand:
    return replace(array, length=size) if isinstance(array, Placeholder) else array


def _is_symmetric(worker: Worker, storage: Storage, arrays: Mapping[str, DeviceArray]) -> bool:
    """Whether a square block equals its transpose, judged by a 64-bit hash. `arrays` are the block's on the device."""
    product, nest = stored_slots(storage, worker.device.kind, with_values=True)
    sizes = division.walk_sizes(product, storage, nest)
    hashes = worker.device.zeros((sizes["tasks"],), WORD)
    call = KernelCall(hash_asymmetry(product, nest), {**arrays, **sizes, "hashes": hashes})
    worker.launch(call, sizes["tasks"], storage.slots)
    return not worker.device.download(hashes).sum()


class _HostValues:
    """The host's copy of a block's values. After they have been written on a GPU, it is fetched when it is needed."""

    def __init__(self, device: Device, storage: Storage, arrays: Mapping[str, DeviceArray]) -> None:
        self._device = device
        self.pairs = [(storage.arrays[name], arrays[name]) for name in ("values", "images") if name in arrays]
        """Each array of values on the host and on the device."""
        self.is_stale = False

    def expire(self) -> None:
        self.is_stale = True

    def refresh(self) -> None:
        if self.is_stale:
            for host, array in self.pairs:
                host[...] = self._device.download(array).view(host.dtype)
            self.is_stale = False


class DeviceBlock:
    """The arrays of one sparse block on a device, from which its products are bound."""

    def __init__(self, worker: Worker, storage: Storage, uploaded: Mapping[str, DeviceArray] | None = None) -> None:
        self.worker = worker
        self.storage = storage
        self.kernels = BlockKernels(storage, worker.device.target, worker.settings)
        self._arrays = dict(uploaded or {})
        self._arrays |= self._upload({name: each for name, each in storage.arrays.items() if name not in self._arrays})
        self._arrays_of_copies: dict[BlockKernels, dict[str, DeviceArray]] = {}
        self.host_values = _HostValues(worker.device, storage, self._arrays)
        self._connect_kernels()

    def _connect_kernels(self) -> None:
        """Gives `kernels` its two callbacks into the device. Neither refers to this block, so there is no cycle."""
        self.kernels.before_copying = self.host_values.refresh
        self.kernels.find_symmetry = partial(_is_symmetric, self.worker, self.storage, self._arrays)

    def _upload(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        upload = self.worker.device.upload
        return {name: upload(each) if isinstance(each, np.ndarray) else each for name, each in arguments.items()}

    def can_overwrite(self, values: Array) -> bool:
        """Whether new values fit the arrays that launches are bound to."""
        return not self.kernels.depends_on_values and fits_in_place(self.storage, values)

    def overwrite(self, values: Array) -> None:
        with_values(self.storage, values)
        if isinstance(device := self.worker.device, Gpu):
            for host, array in self.host_values.pairs:
                device.start_upload(array, host)
            device.synchronize()
        self.host_values.is_stale = False

    def has_own_slots(self) -> bool:
        """Whether it holds one value for each slot, in arrays that nothing else is made from."""
        storage = self.storage
        is_encoded = storage.structure.encodes_values or storage.has_own_images
        return not (self.kernels.depends_on_values or is_encoded) and storage.arrays["values"].flags.writeable

    def with_own_slots(self) -> "DeviceBlock":
        """A block for the same pattern that holds a value of its own, 0, for each slot."""
        return self.with_values(self.worker.device.zeros((self.storage.slots,), self.storage.dtype), self.storage.dtype)

    def with_values(
        self, values: DeviceArray, dtype: DType, *, as_dictionary: bool = False, images: DeviceArray | None = None
    ) -> "DeviceBlock":
        """A block for the same pattern, with values that are on the device: one for each slot, or for each code.

        Under a symmetric pattern, the slots' mirror images may have values of their own.
        """
        on_cpu = self.worker.device.kind == "cpu"
        given = {"values": values} if images is None else {"values": values, "images": images}
        # `overwrite` leaves the padding as it is.
        host = {name: array if on_cpu else np.zeros(array.shape, dtype) for name, array in given.items()}
        storage = self.storage.with_value_array(host.pop("values"), as_dictionary=as_dictionary, **host)
        block = self.with_storage(storage, given)
        block.host_values.is_stale = not on_cpu
        return block

    @property
    def arrays(self) -> Mapping[str, DeviceArray]:
        """The arrays of `storage` on the device."""
        return self._arrays

    @property
    def values(self) -> DeviceArray:
        """The values on the device. Whoever changes them there must `expire` the `host_values`."""
        return self._arrays["values"]

    def with_storage(self, storage: Storage, values: Mapping[str, DeviceArray] | None = None) -> "DeviceBlock":
        """A block for the same pattern with other values. Arrays that are the same are not uploaded again."""
        same = [name for name, old in self.storage.arrays.items() if storage.arrays.get(name) is old]
        uploaded = {name: self._arrays[name] for name in same if name not in ("values", "images")}
        block = DeviceBlock(self.worker, storage, {**uploaded, **(values or {})})
        block.kernels = self.kernels.with_storage(storage)
        block._connect_kernels()
        return block

    def bind(self, product: BlockProduct, operands: Operands) -> list[Launch]:
        """The launches of one of the products of this block's `kernels`."""
        arrays = self._arrays
        if product.block is not self.kernels:
            if product.block not in self._arrays_of_copies:
                self._arrays_of_copies[product.block] = self._upload(product.block.storage.arrays)
            arrays = self._arrays_of_copies[product.block]
        arguments = arrays | {
            "x": _sized(operands.x, product.operand_size),
            "y": _sized(operands.y, product.result_size),
            "w": _sized(operands.w, product.result_size),
            "dots": operands.dots,
            "alpha": operands.alpha,
            "beta": operands.beta if product.overwrites else 1,
        }
        arguments |= {name: Placeholder(name, initial=value) for name, value in product.operation.arguments.items()}
        launches = []
        if not product.overwrites:
            launches += bind_scaling(self.worker, product.operation, operands.y, product.result_size, operands.beta)
        uploaded: dict[int, dict[str, Any]] = {}  # the calls of one pass share their arrays
        for call in product.calls:
            if id(call.arguments) not in uploaded:
                uploaded[id(call.arguments)] = self._upload(call.arguments)
            launches.append(
                self.worker.bind(call.kernel, arguments | uploaded[id(call.arguments)], call.tasks, product)
            )
        return launches
