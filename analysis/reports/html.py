"""Renders self-contained HTML pages from Jinja templates, with inline SVG plots. Users' text is always escaped."""

import base64
import io
from collections.abc import Callable
from functools import wraps
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

BLUE, ORANGE, GREY = "#1f6fb2", "#d9730d", "#8a8f98"
PLOT_STYLE: dict[Any, Any] = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.family": "sans-serif",
    "grid.color": "#e8eaed",
    "legend.frameon": False,
    "lines.markersize": 4,
    "svg.fonttype": "none",  # The browser renders the text, so any writing system works.
    "svg.hashsalt": "fmzoo",
    "text.parse_math": False,  # Otherwise a name with two dollar signs becomes a formula.
}


def render_as_svg(width: float = 5.2, height: float = 3.6) -> Callable[[Callable[..., None]], Callable[..., str]]:
    """Returns a decorator that turns `plot(axes, *arguments)` into `plot(*arguments)`, which returns an SVG data URL.

    `width` and `height` are in inches.
    """

    def wrap_plot(plot: Callable[..., None]) -> Callable[..., str]:
        @wraps(plot)
        def render_data_url(*arguments: Any) -> str:
            with matplotlib.rc_context(PLOT_STYLE):
                figure, svg = Figure((width, height), layout="constrained"), io.BytesIO()
                plot(figure.add_subplot(), *arguments)
                figure.savefig(svg, format="svg", metadata={"Date": None})
            return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

        return render_data_url

    return wrap_plot


def truncate_label(text: str, max_length: int = 22) -> str:
    """Returns a user's `text` as a plot label: at most `max_length` characters, with spaces for unprintable ones."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def render_template(template_name: str, **variables: Any) -> str:
    """Renders the file `template_name` of `templates/` with `variables`, which are escaped. An undefined one raises."""
    loader = jinja2.PackageLoader("fmzoo.analysis.reports")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(template_name).render(variables)
