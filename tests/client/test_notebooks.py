"""What notebooks show."""

from xml.etree import ElementTree

import gradwire as gw


def test_graphs_sessions_and_minima_display(client):
    loss = gw.sum((gw.parameter("µ", [0, 0]) - 1) ** 2).named("loss")
    assert {"µ", "float64[2]", "loss"} <= set(ElementTree.fromstring(loss._repr_svg_()).itertext())
    with client.session(loss) as session:
        assert "<td>µ</td><td>parameter</td><td>float64[2]</td>" in (html := session._repr_html_())
        assert "data:image/svg+xml" in html
        assert "<td>[1. 1.]</td>" in session.minimize(loss)._repr_html_()
    assert "<img" not in session._repr_html_()
