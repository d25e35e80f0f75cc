"""A folder of images: a subfolder for each class, or all in one place and without labels."""

import math
import os
import re
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from stablib.tools.readers.options import Options, check_size, first_few

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".avif", ".webp", ".bmp", ".gif"}
IMAGE_SUFFIXES |= {".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".tga"}
_DEEP = re.compile(r";16[BLN]|'RGB', 65535")  # in Pillow's account of how it will decode a file


def image_files(folder: Path, options: Options, notes: list[str]) -> list[Path]:
    """Relative to the folder. Whatever else it holds is counted in the notes."""
    files, skipped = list[Path](), list[Path]()
    for root, folders, names in os.walk(folder, onerror=_unreadable, followlinks=True):
        here = Path(root).relative_to(folder)
        if any(Path(root).samefile(folder / parent) for parent in here.parents):
            raise ValueError(f"{root} links back to a folder that holds it; remove that link")
        for file in (here / name for name in names):
            is_hidden = any(part.startswith((".", "__MACOSX")) for part in file.parts)
            if is_hidden or file.suffix.lower() not in IMAGE_SUFFIXES:
                skipped.append(file)
            else:
                files.append(file)
        folders.sort()
    loose = [file for file in files if len(file.parts) == 1]
    if not files or 0 < len(loose) < len(files):
        problem = f"has {loose[0]} outside its class folders" if files else "holds no images"
        raise ValueError(f"{folder} {problem}; put the images in one subfolder for each class")
    inner = Counter(name for _, name in {file.parts[:2] for file in files if len(file.parts) > 2})
    if len(shared := sorted(n for n in inner if inner[n] > 1)) > 1 and not options.classes:
        outer = sorted({file.parts[0] for file in files})
        raise ValueError(
            f"the classes in {folder} could be {first_few(outer)}, or the folders "
            f"{first_few(shared)} inside those. Pass each part of the data by itself, or move the "
            "images up into their class folders."
        )
    skipped += {Path(n) for n in next(os.walk(folder))[1]} - {Path(f.parts[0]) for f in files}
    if skipped:
        shown = first_few([file.as_posix() for file in sorted(skipped)], 5)
        notes.append(f"{len(skipped)} files or folders are hidden or hold no images: {shown}.")
    return sorted(files)


def read_images(paths: list[Path], options: Options, notes: list[str]) -> np.ndarray:
    """Read them as torchvision's ImageFolder, Resize and CenterCrop do, but at their own depth."""
    images = []
    for path in paths:
        try:
            images.append(_read(path, options, len(paths)))
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(
                f"{path} cannot be read as an image ({error}); repair or remove it"
            ) from None
        size, first = images[-1].shape[1:], images[0].shape[1:]
        if size != first:
            raise ValueError(
                f"{path} has size {size} but {paths[0]} has {first}. "
                "Give the model's size with --resize."
            )
        if images[-1].dtype != images[0].dtype:
            raise ValueError(f"{path} and {paths[0]} differ in depth; save all images at one depth")
    x = np.stack(np.broadcast_arrays(*images))  # grey images among colour ones get three channels
    if x.itemsize > 2 and x.max() > 255 and not options.scale:
        raise ValueError(
            f"the images hold {x.dtype} up to {x.max():g}; give their white with --scale"
        )
    if options.resize:
        notes.append(f"Images were resized and cropped to {options.resize} pixels.")
    return x


def _read(path: Path, options: Options, count: int) -> np.ndarray:
    """Channels first, and without transparency."""
    with Image.open(path) as file:
        pixels = options.resize**2 if options.resize else math.prod(file.size)
        check_size(
            12 * count * pixels, f"{count} images like {path}", "Lower --limit, or --resize."
        )
        kind: type = np.uint8
        if file.mode[0] in "IF":  # Pillow's own conversion would clip these at 255
            kind = np.uint16 if "16" in file.mode or file.format == "PPM" else np.float32
            image = Image.fromarray(np.asarray(file).astype(np.float32))
        elif _DEEP.search(str(file.tile)):
            raise ValueError(
                f"{path} has 16 bits in each of several channels, of which only 8 can be read. "
                "Save the images as arrays in an .npz, or with 8 bits."
            )
        else:
            mode = "L" if file.mode in ("1", "L", "LA") else "RGB"
            image = _opaque(file.convert("RGBA"), path, options.background).convert(mode)
    if options.resize:
        from torchvision.transforms import functional  # slow to import

        image = functional.center_crop(functional.resize(image, options.resize), options.resize)
    values = np.asarray(image).round().clip(0, 65535) if kind == np.uint16 else np.asarray(image)
    return np.moveaxis(np.atleast_3d(values.astype(kind)), 2, 0)


def _opaque(image: Image.Image, path: Path, background: str | None) -> Image.Image:
    if background:
        return Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    colours, alpha = np.asarray(image)[..., :3].astype(int), np.asarray(image)[..., 3]
    if (hidden := 2 * alpha.astype(int) < alpha.max()).any():
        alike = np.abs(colours[~hidden] - np.median(colours[hidden], 0)).max(1) < 16
        if alike.mean() > 0.1:
            raise ValueError(
                f"{path} shows only against a background; pass --background white or black"
            )
    return image


def _unreadable(error: OSError) -> None:
    raise ValueError(f"{error.filename} cannot be listed ({error.strerror}); repair or remove it")
