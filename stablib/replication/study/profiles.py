"""The grid of each notebook under each profile.

They live here, and not in the notebooks, because notebooks 3 and 4, and 5 and 6, share their runs,
and because `stablib run --dry-run` lists them without starting a kernel.
"""

from dataclasses import fields
from typing import Any

from stablib.replication.study.grids import (
    ComplexityGrid,
    DecayGrid,
    Grid,
    LawGrid,
    MLPGrid,
    ToyGrid,
    VGGGrid,
)

THREE, FIVE = (0, 1, 2), (0, 1, 2, 3, 4)


def _ablation(base: VGGGrid, **changes: Any) -> DecayGrid:
    return DecayGrid(**{item.name: getattr(base, item.name) for item in fields(VGGGrid)} | changes)


QUICK_MLPS = MLPGrid(
    datasets=("mnist5k",),
    seeds=(0, 1),
    widths=(32, 64, 128),
    epochs=40,
    points=200,
    protocol_points=50,
    local_points=25,
    check_points=10,
)
QUICK_VGGS = ComplexityGrid(
    datasets=("mnist5k",),
    seeds=(0, 1),
    depths=(11,),
    width=0.125,
    sizes=(60, 120, 240),
    epochs=20,
    batch_size=20,
    lr=0.01,
    epsilon=0.1,  # 8/255 hardly troubles a network on digits
    step_size=0.05,
    attack_steps=3,
    test_steps=10,
    points=100,
    strong_points=30,
    distance_points=0,
    draw_subsets=True,
    map_sizes=(40,),
    map_taus=(0.02, 1),
    map_rates=(0.05,),
    map_steps=80,
)

CPU_MLPS = MLPGrid(
    datasets=("mnist", "cifar10"),
    per_dataset={
        "mnist": {"sam": True, "compare_sam": True, "fixed_epochs": 5, "networks": ("step",)},
        "cifar10": {
            "widths": (128, 256, 512, 1024),
            "fixed_epochs": 14,  # as long as width 512 takes to fit
            "networks": ("cnn",),
            "proof_widths": (128, 512, 1024),
        },
    },
    proof_points=200,  # the semidefinite bound takes seconds a point
    seeds=FIVE,
    widths=(128, 256, 512, 1024, 2048),
    epochs=300,  # in a pilot, the slowest at depth 4 took 81: width 128 on CIFAR-10
    exact_statistics=True,
    cnn_samples=10_000,
    other_seeds=3,
    other_max_width=512,
    points=1000,
    protocol_points=200,
    local_points=100,
    train_share=0.1,
    check_points=30,
    draw_subsets=True,
)
CPU_VGGS = ComplexityGrid(
    datasets=("cifar10",),
    seeds=THREE,
    depths=(11, 16),
    width=0.25,
    sizes=(10_000,),
    step_size=4 / 255,
    attack_steps=3,
    points=2000,
    other_points=500,
    strong_points=500,
    draw_subsets=True,
    least_tau=4,
    confirmation_seeds=(3, 4, 5),
    confirmation={"xavier": True, "attack_steps": 5},  # chosen on training fit alone
    radii=(2 / 255, 4 / 255),
    map_sizes=(250, 1000),
    map_taus=(0.02, 4),
    map_steps=800,
    map_short_recipe=True,
)
CPU_DECAY = _ablation(CPU_VGGS, depths=(11,), decays=(1e-3, 3e-3, 6e-3, 9e-3), standard_sweep=False)

PAPER_MLPS = MLPGrid(
    datasets=CPU_MLPS.datasets,
    per_dataset=CPU_MLPS.per_dataset,
    seeds=FIVE,
    widths=CPU_MLPS.widths,
    epochs=500,
    exact_statistics=True,
    check_points=200,
)
PAPER_LAW = LawGrid(
    datasets=("mnist", "cifar10", "cifar100"),
    seeds=FIVE,
    n=1024,
    widths=(32, 64, 128, 256, 512, 1024),
    epochs=5000,
)
PAPER_VGGS = ComplexityGrid(
    datasets=("cifar10", "cifar100"), seeds=THREE, certified_points=3, draw_subsets=True
)
PAPER_DECAYS = tuple(k / 1000 for k in range(1, 11))

# Keyed by profile, then by the first notebook that uses the grid.
GRIDS: dict[str, dict[str, Grid]] = {
    "quick": {
        "01": ToyGrid(),
        "02": LawGrid(datasets=("mnist5k",), seeds=THREE),
        "03": QUICK_MLPS,
        "05": QUICK_VGGS,
        "06": _ablation(
            QUICK_VGGS, sizes=(120,), decays=(1e-2, 0.1), distance_points=10, standard_sweep=False
        ),
    },
    "cpu": {
        "01": ToyGrid(),
        "02": LawGrid(datasets=("mnist", "cifar10"), seeds=FIVE),
        "03": CPU_MLPS,
        "05": CPU_VGGS,
        "06": CPU_DECAY,
    },
    "paper": {
        "01": ToyGrid(resolution=1500),
        "02": PAPER_LAW,
        "03": PAPER_MLPS,
        "05": PAPER_VGGS,
        "06": _ablation(PAPER_VGGS, datasets=("cifar10",), depths=(16, 19), decays=PAPER_DECAYS),
    },
}


def default_grid(notebook: str, profile: str) -> Grid:
    return GRIDS[profile].get("03" if notebook == "04" else notebook, Grid())
