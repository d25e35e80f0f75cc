"""An audit's folder. Only what an earlier audit wrote there is replaced, and all at once."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from stablib.engine.files import read_json, write_json
from stablib.tools.readers.options import Options, first_few

PAGE, NOTEBOOK, SAMPLES, EXPORTS = "index.html", "audit.ipynb", "samples.csv", "exports"
_RECORD = ".stablib-audit.json"  # the hash of each file that the audit wrote


def inputs(options: Options) -> dict[str, Path]:
    """Return the files that an audit reads, by the names that they were given."""
    names = [options.model, str(options.model).rpartition(":")[0], *options.weights]
    names += [options.data, options.train_data, *options.classes[:1]]
    paths = {name: Path(name).expanduser() for name in names if name}
    return {name: path for name, path in paths.items() if os.path.isfile(path)}


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def replacing(out: Path, options: Options, names: list[str]) -> Iterator[Path]:
    """Give a folder in which to write these files and folders, and then move them into `out`."""
    _replaceable(out, options, names)
    nearest = next(folder for folder in (out, *out.parents) if folder.exists())
    # A move needs one file system, which a mounted folder does not share with its parent.
    is_beside = nearest == out and os.access(out.parent, os.W_OK) and not out.is_mount()
    with tempfile.TemporaryDirectory(
        prefix=".audit-", dir=out.parent if is_beside else nearest, ignore_cleanup_errors=True
    ) as scratch:
        (new := Path(scratch, "new")).mkdir()
        yield new
        written = {name: sha256(new / name) for name in _files(new, names)}
        write_json(new / _RECORD, written)
        old = _replaceable(out, options, names)  # again, since an audit may take hours
        # The page leaves first and arrives last, so it never stands beside another audit's table.
        moves = [(out / n, Path(scratch, "old", n)) for n in sorted(old, key=lambda n: n != PAGE)]
        moves += [(new / n, out / n) for n in sorted([_RECORD, *written], key=lambda n: n == PAGE)]
        with ExitStack() as undo:
            for source, target in moves:
                target.parent.mkdir(parents=True, exist_ok=True)
                undo.callback(_move_back, source, target)
                source.replace(target)
            undo.pop_all()


def _move_back(source: Path, target: Path) -> None:
    if not source.exists():
        target.replace(source)


def _files(folder: Path, names: list[str]) -> list[str]:
    paths = [folder / name for name in names if name != EXPORTS]
    paths += sorted((folder / EXPORTS).glob("[!.]*")) if EXPORTS in names else []
    return [path.relative_to(folder).as_posix() for path in paths if os.path.lexists(path)]


def _replaceable(out: Path, options: Options, names: list[str]) -> list[str]:
    """Return the files that must make way, or refuse if any is not the audit's to replace."""
    if any(path.is_file() for path in (out, out / EXPORTS)):
        raise ValueError(f"{out} or its {EXPORTS} is a file; choose another --out")
    record, found = read_json(out / _RECORD) or {}, _files(out, names)
    if PAGE in record and PAGE not in names:
        raise ValueError(f"{out} holds the whole report of an audit; choose another out_dir")
    read = {path.resolve() for path in inputs(options).values()}
    if own := [name for name in found if (out / name).resolve() in read]:
        raise ValueError(f"the report would replace its input {out / own[0]}; choose another --out")
    if foreign := [n for n in found if not (out / n).is_file() or record.get(n) != sha256(out / n)]:
        raise ValueError(
            f"{out} holds {first_few(foreign, 4)}, which an audit did not write or which changed "
            "since. Choose another --out, or move them away."
        )
    return [*found, _RECORD] if record else found
