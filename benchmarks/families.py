"""The five matrix families, and two finite-element matrices."""

import numpy as np

import ust_dist as ud
from ust_dist.tensor.parser import short_name

SPD = ("diffusion", "hpcg", "mesh")
SIZES = {
    "tiny": {"diffusion": 20, "hpcg": 14, "blocks": 7, "mesh": 4000, "rmat": 12},
    "25M": {"diffusion": 150, "hpcg": 100, "blocks": 48, "mesh": 1_500_000, "rmat": 21},
    "100M": {"diffusion": 243, "hpcg": 155, "blocks": 75, "mesh": 6_700_000, "rmat": 23},
}
SYSTEMS = {"tetrahedra": 1.3, "elasticity": 1.15}
"""The scales at which these systems have over 15 million entries."""


def add_arguments(parser, size, names=None):
    parser.add_argument("--size", choices=SIZES, default=size, help="about how many entries")
    parser.add_argument("--families", nargs="+", choices=SIZES[size], default=list(names or SIZES[size]))


def gallery(family, size):
    return f"gallery:{family}:{SIZES[size][family]}"


def add_systems(parser):
    parser.add_argument("--systems", nargs="*", choices=SYSTEMS, default=list(SYSTEMS), help="they need scikit-fem")
    parser.add_argument("--folder", help="where assembled systems are kept between runs")


def matrices(options):
    """Yields the name and the SciPy matrix of each family and each system that is asked for."""
    for family in options.families:
        yield family, ud.read(gallery(family, options.size)).to_scipy()
    for name in options.systems:
        import systems

        yield name, systems.load(name, SYSTEMS[name], options.folder).matrix


def formats(tensor):
    """The formats of a DistTensor's blocks in this process, and the bytes that a product reads of them."""
    shards = tensor._view.handle.matrix.local.shards
    stored = [block.storage for shard in shards for block in shard.blocks]
    names = " + ".join(dict.fromkeys(f"`{short_name(each.structure)}`" for each in stored))
    orders = dict.fromkeys(f", by {shard.reordering}" for shard in shards if shard.reordering)
    return names + "".join(orders), sum(each.nbytes for each in stored)


def check(found, wanted, what, tolerance=1e-13):
    assert np.linalg.norm(found - wanted) <= tolerance * np.linalg.norm(wanted), f"results differ: {what}"
