"""The data sets of a notebook: those that the library knows, and a user's own images."""

import functools
from dataclasses import replace
from pathlib import Path

from stablib.engine.progress import say
from stablib.tools.readers.samples import flat_image
from stablib.tools.readers.splits import own_data
from stablib.training.data import DATASETS, Data, Facts, Split, is_own, prepared
from stablib.training.runs import MLPRun, Run

_REMEDY = "Save an .npz with x_train, y_train, x_test and y_test, whose images are uint8"
_MOST_WEIGHTS = 10**9


def facts_of(name: str) -> Facts:
    if not is_own(name):
        return DATASETS[name]
    data = _images(*_version(name))
    return Facts(data.name, tuple(data.train.x.shape[1:]), data.classes, len(data.train))


def check_size(run: Run) -> None:
    """Refuse before any work what would end in an allocator's error."""
    size = facts_of(run.dataset).size
    if run.n is not None and not 2 <= run.n <= size:
        raise ValueError(f"{run.dataset} allows 2 to {size} training samples, not {run.n}")
    if isinstance(run, MLPRun) and (run.depth - 1) * run.width**2 > _MOST_WEIGHTS:
        raise ValueError(f"{run} has over {_MOST_WEIGHTS:,} weights; lower widths or depths")


def own_part(run: Run) -> Data | None:
    """Return what a run takes of a user's images; None if it names a known data set."""
    seed = run.seed if run.draw_subset else None
    return (
        _cut(_images(*_version(run.dataset)), run.n, run.side, seed)
        if is_own(run.dataset)
        else None
    )


_cut = functools.lru_cache(maxsize=6)(prepared)


def _version(name: str) -> tuple[Path, float]:
    """With the time in its key, a file that is saved again is read again."""
    if not (path := Path(name).expanduser().resolve()).exists():
        raise ValueError(f"there is no file or folder {name} to take the images from")
    return path, max(each.stat().st_mtime for each in (path, *path.rglob("*")))


@functools.lru_cache(maxsize=2)
def _images(path: Path, _: float) -> Data:
    try:
        data = own_data(path, {}, notes := list[str]())
    except ValueError as error:
        raise ValueError(f"{str(error).partition(' In compare')[0]} {_REMEDY}.") from None
    shape = data.train.x.shape[1:]
    image = shape if len(shape) == 3 else flat_image(shape.numel())
    if not image or (len(shape) == 1 and image[0] > 1):  # flat colours could lie in either order
        raise ValueError(f"{path.name} has samples of shape {tuple(shape)}, not images. {_REMEDY}.")
    if any(split.x.min() < 0 or split.x.max() > 1 for split in data.splits.values()):
        raise ValueError(f"the pixels of {path.name} must lie in [0, 1], as ε does. {_REMEDY}.")
    for note in dict.fromkeys(notes):
        say(note)
    train, test = (Split(s.x.reshape(-1, *image), s.y) for s in data.splits.values())
    # The slash keeps a folder from passing for a data set of the papers.
    return replace(data, name=path.name + "/" * path.is_dir(), train=train, test=test)
