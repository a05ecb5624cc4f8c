import math

from hypothesis import example, given
from hypothesis import strategies as st

from rankdeck.tui.render.charts import Chart, Series
from rankdeck.tui.render.line import length
from rankdeck.tui.render.plot import framed, plotted


def drawn(chart, width, height):
    return ["".join(text for text, _ in line) for line in plotted(chart, width, height)]


def test_a_curve_runs_from_its_first_point_to_its_last():
    rows = drawn(Chart("", [Series([0, 10, 20], [8000, math.nan, 0])], unit=1000), 21, 5)
    assert rows[0].startswith("   8 ⠉") and rows[3].startswith("   0  ") and rows[3][-1] in "⣀⢄"
    assert rows[4].split() == ["0", "10", "20"]


def test_without_a_known_point_it_says_why_and_draws_nothing():
    assert drawn(Chart("", [Series([1], [math.nan])], empty="Not reported."), 20, 5) == ["Not reported.".ljust(20)]


@example([[2e-313]], None, 20, 4, "")
@given(
    st.lists(st.lists(st.floats(), max_size=40), max_size=3),
    st.none() | st.floats(0, 1e12),
    st.integers(8, 90),
    st.integers(2, 20),
    st.text(max_size=30),
)
def test_any_readings_fill_the_frame_exactly(series, top, width, height, title):
    chart = Chart(title, [Series(range(len(ys)), ys) for ys in series], [title] * len(series), top)
    lines = framed(chart, plotted(chart, width - 4, height - 2), width, height)
    assert [length(line) for line in lines] == [width] * height
