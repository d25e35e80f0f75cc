"""What a reader sees at each width: the bracket, and the nearest images with another label."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from stablib.display.plots import pixels
from stablib.replication.study.tables import describe_scale, finished
from stablib.training.data import class_name

IMAGES = 4


@dataclass(frozen=True)
class Explorer:
    dataset: str
    note: str
    stops: list[dict[str, Any]]  # one for each width
    farthest: float  # the end of the axis that all brackets share


def explorers(tables: Path) -> list[Explorer]:
    stability, images = (finished(tables, name) for name in ("stability", "boundary_images"))
    if stability is None:
        return []
    found = []
    for dataset, rows in stability.query("split == 'test'").groupby("dataset", sort=False):
        rows = rows[rows["depth"] == rows["depth"].iloc[0]]
        means = rows.pivot_table("mean", "width", "bound")
        own = None if images is None else images[images["dataset"] == dataset]
        stops = [
            {"width": width, "lower": mean["local"], "upper": mean["attack"]}
            | {"accuracy": rows.loc[rows["width"] == width, "test_accuracy"].mean()}
            | {"images": [] if own is None else _images(own[own["width"] == width])}
            for width, mean in means.iterrows()
        ]
        note = (
            f"{describe_scale(rows)}. The bar has means in all of space, over "
            f"{rows['points'].min()} certified test points and {rows['points'].max()} attacked "
            "ones, so each end has a sampling error."
        )
        if own is not None and len(own):
            note += f" The images are of seed {own['seed'].iloc[0]}, and stay within [0, 1]."
        if len(stops) > 1 and np.isfinite(means["attack"]).all():
            found.append(Explorer(str(dataset), note, stops, means["attack"].max()))
    return found


def _images(rows: pd.DataFrame) -> list[dict[str, Any]]:
    shown = []
    for row in rows.head(IMAGES).to_dict("records"):
        image, point = pixels([row["image"], row["point"]], row["channels"])
        change = 0.5 + (point - image) / (2 * np.abs(point - image).max() + 1e-12)
        row |= {key: class_name(row["dataset"], row[key]) for key in ("predicted", "becomes")}
        shown.append(row | {"png": _png(np.concatenate([image, point, change], 2))})
    return shown


def _png(image: np.ndarray) -> str:
    content = io.BytesIO()
    values = (255 * np.moveaxis(image, 0, -1)).round().astype(np.uint8).squeeze()
    Image.fromarray(values).save(content, "png")
    return base64.b64encode(content.getvalue()).decode()
