"""One look for every figure, table and computed sentence of the notebooks."""

import functools
import html
import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import jinja2
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from IPython.display import display
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from stablib.display import exports

__all__ = [
    "BLUE",
    "BROWN",
    "COLOURS",
    "GREEN",
    "GREY",
    "ORANGE",
    "PINK",
    "PURPLE",
    "RED",
    "SKY",
    "accuracy_band",
    "boundary_pairs",
    "bracketed",
    "by_dataset",
    "columns",
    "digits",
    "itemise",
    "lines",
    "over_seeds",
    "panels",
    "pixels",
    "plain_ticks",
    "show",
    "state",
    "tabulate",
    "use_theme",
    "verdicts",
]

BLUE, ORANGE, GREEN, RED, PURPLE, BROWN, PINK, GREY, YELLOW, SKY = sns.color_palette("colorblind")
# The same colour for the same thing everywhere: blue is proven or plain, red is attacked.
COLOURS = {
    name: colour
    for colour, names in (
        (BLUE, ["certified", "local", "standard", "lower bound"]),
        (RED, ["attacked", "attack", "adversarial", "measured", "our search"]),
        (ORANGE, ["paper", "co-stability", "ECLipsE"]),
        (GREY, ["spectral", "no BatchNorm", "radii to 2"]),
        (GREEN, ["eclipse", "train"]),
        (PURPLE, ["test", "Jacobian"]),
        (SKY, ["tuned", "radii to 0.1"]),
        ("0.2", ["upper bound"]),
    )
    for name in names
}
VARIABLES = {"d", "curve", "bound", "split", "training", "model", "reading", "depth", "n", "rate"}
VARIABLES |= {"rule", "dataset", "method"}
_PHONE_LETTERS = 42  # that fit across a table, on a screen of 390 pixels


def use_theme() -> None:
    """Give Matplotlib the look that all our figures share."""
    sns.set_theme(style="whitegrid", palette="colorblind", font="DejaVu Sans", font_scale=0.9)
    plt.rcParams.update(
        {"axes.spines.top": False, "axes.spines.right": False, "grid.color": "0.92"}
    )
    plt.rcParams.update({"legend.frameon": False, "figure.max_open_warning": 0})
    plt.rcParams["axes.formatter.min_exponent"] = 3  # log axes read 0.6, not 6×10⁻¹


def panels(columns: int, rows: int = 1, height: float = 3.1, **options: Any) -> tuple[Figure, Any]:
    """Make a figure of the page's width. Returns it, and a flat array of its axes."""
    size = (9.6 if columns > 1 else 6.4, height * rows + 0.3)
    figure, axes = plt.subplots(rows, columns, figsize=size, layout="constrained", **options)
    return figure, np.ravel(axes)


def lines(
    axes: Axes, table: pd.DataFrame, x: str, y: str, hue: str | None = None, *,
    xlabel: str | None = None, ylabel: str | None = None, title: str | None = None,
    log: str = "", **options: Any,
) -> None:  # fmt: skip
    """Means over seeds with a band of one standard deviation. `log` names the log axes."""
    table = table.replace([np.inf, -np.inf], np.nan).dropna(subset=[x, y])
    axes.set(xlabel=x if xlabel is None else xlabel, ylabel=y if ylabel is None else ylabel)
    axes.set_title(title or "")
    if table.empty:
        axes.text(0.5, 0.5, "undefined in every run", ha="center", transform=axes.transAxes)
        return
    if hue:
        levels = list(options.get("hue_order", table[hue].unique()))
        shades = sns.color_palette("crest", len(levels))
        known = all(level in COLOURS for level in levels)
        options.setdefault("palette", COLOURS if known else dict(zip(levels, shades, strict=True)))
    marker = "o" if table[x].nunique() <= 15 else None  # more would hide the lines
    options = {"marker": marker, "errorbar": "sd", **options}
    sns.lineplot(table, x=x, y=y, hue=hue, ax=axes, **options)
    axes.set(**{f"{axis}scale": "log" for axis in log})
    if x == "epoch":
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    elif (ticks := sorted(table[x].unique())) and len(ticks) <= 7:
        axes.set_xticks(ticks, [f"{tick:,.4g}" if tick < 1e3 else f"{tick:,.0f}" for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())


def plain_ticks(axis: Axis) -> None:
    """Label a logarithmic axis at 1, 2 and 5, in plain digits."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(NullLocator())


def columns(
    table: pd.DataFrame, x: str, labels: dict[str, str], hue: str, *,
    across: int | None = None, height: float = 2.7, **options: Any,
) -> tuple[Figure, Any]:  # fmt: skip
    """Draw a panel of `lines` for each column that `labels` names."""
    across = across or len(labels)
    figure, axes = panels(across, math.ceil(len(labels) / across), height)
    for ax, (column, label) in zip(axes, labels.items(), strict=False):
        lines(ax, table, x, column, hue, ylabel=label, **options)
    for ax in axes[len(labels) :]:
        ax.remove()
    return figure, axes[: len(labels)]


def show(figure: Figure, title: str, note: str) -> None:
    """Display a figure, and below it what it shows, its data, scale and seeds."""
    finish(figure)
    content, metadata = as_output(figure, title, note)
    if path := exports.free_path(exports.slug(title), ".pdf"):
        caption(figure, "", note)
        exports.write_pdf(path, figure)
    metadata["stablib"] = {"title": title, "note": note} | ({"file": path.name} if path else {})
    display(content, raw=True, metadata=metadata)
    heading = title if title.endswith("?") else f"{title}."
    markup = f"<p><b>{html.escape(heading)}</b> <small>{html.escape(note)}</small></p>"
    below = {"text/html": markup, "text/plain": note}
    display(below, raw=True, metadata={"stablib": {"is_caption": True}})


def caption(figure: Figure, title: str, note: str) -> None:
    """Write them into a figure that will travel alone."""
    width = figure.get_figwidth()
    if heading := textwrap.fill(legible(title), int(width * 9)):
        figure.suptitle(heading, fontweight="bold", x=0.01, ha="left", parse_math=False)
    below = textwrap.fill(legible(note), int(width * 15))
    figure.supxlabel(below, fontsize=8, color="0.35", x=0.01, ha="left", parse_math=False)
    finish(figure)


def finish(figure: Figure) -> None:
    """Lay a figure out, and take it from pyplot, which would show it a second time."""
    _share_legend(figure)
    figure.set_layout_engine("constrained", h_pad=0.08, w_pad=0.06)
    if any(axes.get_aspect() != "auto" for axes in figure.axes):
        figure.draw_without_rendering()  # axes of fixed shape settle only on a second pass
    plt.close(figure)


def as_output(figure: Figure, title: str, note: str) -> tuple[dict[str, Any], dict[str, Any]]:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110, metadata={"Software": None})
    content = {"image/png": image.getvalue(), "text/plain": f"<Figure: {title}>"}
    return content, {"image/png": {"alt": " ".join(f"{title} {note}".split())}}


def legible(text: str, otherwise: str | None = None) -> str:
    """Return the text if the figures' font can draw it, and else `otherwise` or it with gaps."""
    known = get_font(findfont("DejaVu Sans")).get_charmap()
    drawable = "".join(letter if ord(letter) in known or letter == "\n" else "?" for letter in text)
    return drawable if drawable == text or otherwise is None else otherwise


def _share_legend(figure: Figure) -> None:
    """Move the legends of all panels into one, beside them, where it hides no data."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        if legend := axes.get_legend():
            heading = legend.get_title().get_text()
            for handle, text in zip(legend.legend_handles, legend.get_texts(), strict=True):
                label = text.get_text()
                if label in VARIABLES:  # seaborn names each variable, when it shows several
                    heading = label
                else:
                    entries.setdefault(f"{heading} = {label}" if label.isdigit() else label, handle)
            legend.remove()
    if entries:
        labels = [label.strip() for label in entries]
        figure.legend(entries.values(), labels, loc="outside right center")


def digits(value: float, form: str = "#.3g") -> str:
    """Format a number, by default to the three digits that show a change of 2%."""
    return format(value, form).removesuffix(".")


def bracketed(ours: float, low: float, high: float, form: str = "#.3g") -> str:
    """Format a number with its interval, if it has one."""
    text = digits(ours, form)
    text += f" [{digits(low, form)}, {digits(high, form)}]" if low <= high else ""
    return text.replace("-", "−").replace("nan", "undefined")


def tabulate(table: pd.DataFrame, form: str = ".4g", name: str | None = None) -> None:
    """Display every row and column of a table. Its text is escaped.

    Its download is called `name`, or else after its columns.
    """
    if table.empty:
        return
    options = {"index": False, "float_format": lambda v: digits(v, form), "na_rep": "undefined"}
    table = table.rename_axis(columns=None)  # a pivot's name would head an empty column
    with pd.option_context("display.max_colwidth", None):
        text = table.to_string(**options)
    cells = table.astype(object).map(lambda v: digits(v, form) if isinstance(v, float) else v)
    header, rows = list(map(str, table)), cells.where(table.notna(), "undefined").map(str).values
    longest = [
        max(map(len, [*name.split(), *each])) for name, each in zip(header, rows.T, strict=True)
    ]
    markup = _macros().numbers(header, rows, sum(longest) + 3 * len(header) > _PHONE_LETTERS)
    if path := exports.free_path(exports.slug(name or " ".join(map(str, table))), ".csv"):
        exports.write_csv(path, pd.DataFrame(table.attrs.get("numbers", table)))
    metadata = {"stablib": {"file": path.name}} if path else {}
    display({"text/html": markup, "text/plain": text}, raw=True, metadata=metadata)


def state(sentence: str, warning: bool = False) -> None:
    """Display a sentence that was computed from this run's numbers. It stays plain text."""
    kind = "warning" if warning else "finding"
    markup = f'<blockquote class="{kind}">{html.escape(sentence)}</blockquote>'
    display({"text/html": markup, "text/plain": sentence}, raw=True)


def origin(sentence: str, is_published: bool = True) -> None:
    """Say where numbers came from. Unless they are the published ones, a page drops conclusions."""
    content = {"text/html": f"<p class='small'>{html.escape(sentence)}</p>", "text/plain": sentence}
    display(content, raw=True, metadata={"stablib": {"is_published": is_published}})


def itemise(sentences: Sequence[str]) -> None:
    """Display sentences as a list. They stay plain text."""
    markup = "".join(f"<li>{html.escape(sentence)}</li>" for sentence in sentences)
    display({"text/html": f"<ul>{markup}</ul>", "text/plain": "\n".join(sentences)}, raw=True)


def over_seeds(
    table: pd.DataFrame, by: Sequence[str], columns: dict[str, str], form: str = ".3f"
) -> pd.DataFrame:
    """Give each group's mean ± standard deviation as text, under the new names in `columns`."""

    def summary(values: pd.Series) -> str:
        deviation = values.std() if values.nunique() > 1 else 0.0  # not the rounding of a mean
        spread = f" ± {digits(deviation, form)}" if values.count() > 1 else ""
        some = f" (only {values.count()} of {len(values)} runs)" if values.hasnans else ""
        return digits(values.mean(), form) + spread + some if values.count() else "undefined"

    grouped = table.groupby(list(by), sort=False)
    shown = grouped[list(columns)].agg(summary).rename(columns=columns).reset_index()
    numbers = grouped[list(columns)].agg(["mean", "std", "count"])
    numbers.columns = [f"{columns[name]}, {kind}" for name, kind in numbers]
    shown.attrs["numbers"] = numbers.reset_index().to_dict("list")  # which `tabulate` exports
    return shown


def verdict(claim: dict[str, Any]) -> None:
    """Display a claim's verdict, and record the claim in the notebook."""
    content = {"text/html": _macros().one(claim), "text/plain": _in_a_line(claim)}
    display(content, raw=True, metadata={"stablib": {"claim": claim}})


def verdicts(claims: pd.DataFrame, brief: bool = False) -> None:
    """Display a table of recorded claims. Unless it is `brief`, each effect is defined too."""
    rows = claims.to_dict("records")
    markup, text = _macros().table(rows, brief), "\n".join(map(_in_a_line, rows))
    display({"text/html": markup, "text/plain": text}, raw=True)


@functools.cache
def _macros() -> Any:
    pages = jinja2.Environment(loader=jinja2.PackageLoader("stablib.display"), autoescape=True)
    return pages.get_template("outputs.html").module


def _in_a_line(claim: dict[str, Any]) -> str:
    about = f"{claim['claim']} ({claim['dataset']}, {claim['architecture']})"
    return f"{about}: {claim['verdict']}, {claim['reason'] or claim['stated']}"


def accuracy_band(
    axes: Axes,
    curves: pd.DataFrame,
    title: str,
    ylabel: str = "accuracy",
    *,
    proven: str = "certified",
) -> None:
    """Draw the curves of `Stability.accuracy_curves`, and shade the unknown truth between."""
    radius, certified, attacked = (
        curves["radius"],
        100 * curves["certified"],
        100 * curves["attacked"],
    )
    axes.fill_between(radius, certified, attacked, color="0.9")
    axes.plot(radius, attacked, color=RED, label="attacked")
    axes.plot(radius, certified, color=BLUE, label=proven)
    axes.set(xlabel="$\\ell_2$ radius", ylabel=f"{ylabel} (%)", ylim=(-2, 102))
    axes.set_title(legible(title), parse_math=False)
    axes.legend()


def by_dataset(table: pd.DataFrame, y: str, hue: str, **options: Any) -> Figure:
    """Draw a panel of `lines` against the width, for each data set."""
    datasets = table.groupby("dataset", sort=False)
    figure, axes = panels(len(datasets), height=2.6)
    for ax, (name, rows) in zip(axes, datasets, strict=True):
        lines(ax, rows, "width", y, hue, title=str(name), **options)
    return figure


def boundary_pairs(images: Any, points: Any, labels: Sequence[tuple[str, str]]) -> Figure:
    """Images in [0, 1], channels first, above their boundary points and the amplified changes."""
    figure, axes = panels(max(len(images), 2), rows=3, height=1.4)
    grid = axes.reshape(3, -1)
    for ax in axes:
        ax.set(xticks=[], yticks=[], frame_on=False)
    for column, (image, point, titles) in enumerate(zip(images, points, labels, strict=True)):
        change = point - image
        pictures = image, point, 0.5 + change / (2 * np.abs(change).max() + 1e-12)
        for ax, picture, title in zip(grid[:, column], pictures, (*titles, ""), strict=True):
            ax.imshow(np.moveaxis(picture, 0, -1).clip(0, 1), cmap="gray", vmin=0, vmax=1)
            ax.set_title(title, fontsize=8, parse_math=False)
    for ax, name in zip(
        grid[:, 0], ("sample", "boundary\npoint", "change\n(amplified)"), strict=True
    ):
        ax.set_ylabel(name)
    return figure


def pixels(encoded: Sequence[str], channels: int) -> np.ndarray:
    """Square images from the text that `measurements.boundary_images` puts in its table."""
    values = np.array([np.frombuffer(bytes.fromhex(text[1:]), ">u2") for text in encoded]) / 65535
    side = round((values.shape[1] / channels) ** 0.5)
    return values.reshape(-1, channels, side, side)
