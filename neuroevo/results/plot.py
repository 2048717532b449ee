"""A run's Pareto front as a Plotly figure."""

import html

import pandas as pd
import plotly.graph_objects as go

from neuroevo.core.errors import make_unknown_name_error


def plot_front(
    front: pd.DataFrame, trials: pd.DataFrame, knee_id: int | None, x: str, y: str, log_scale: bool
) -> go.Figure:
    """Return a scatter plot of the columns `x` and `y` of `trials` and `front`, with the knee point marked.

    With `log_scale`, an axis is logarithmic if all its values on the front are positive.
    """
    for name in {x, y}.difference(front):
        raise make_unknown_name_error("quantity", name, front)
    figure = go.Figure(layout={"template": "simple_white", "legend": {"orientation": "h", "y": 1.1}})
    if x in trials and y in trials:
        figure.add_scatter(x=trials[x], y=trials[y], mode="markers", name="trials", marker={"color": "#c4c9d1"})
    hover_texts = [html.escape(f"{row['id']}: {row.get('architecture', '')}") for row in front.to_dict("records")]
    figure.add_scatter(x=front[x], y=front[y], mode="markers", name="front", text=hover_texts, marker={"size": 9})
    if knee_id is not None:
        knee = front[front["id"] == knee_id]
        figure.add_scatter(x=knee[x], y=knee[y], mode="markers", name="knee", marker={"size": 17, "symbol": "star"})
    for name, update_axis in ((x, figure.update_xaxes), (y, figure.update_yaxes)):
        update_axis(title=html.escape(name), type="log" if log_scale and (front[name] > 0).all() else "-")
    return figure
