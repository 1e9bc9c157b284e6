import csv
import io

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from fmzoo.cli.csv_output import write_csv

NUMBERS = ["-5", "+3", "-1.5e3"]


@given(st.lists(st.text('=+-@ \t\r\n",a(', min_size=1, max_size=4) | st.sampled_from(NUMBERS), min_size=1, max_size=5))
def test_write_csv_round_trips_names_and_values_and_escapes_formulas(texts):
    file = io.BytesIO()
    write_csv([pa.table({texts[0]: texts[:1]}), pa.table({texts[0]: pa.array(texts[1:], pa.string())})], file)
    values = [value for [value] in csv.reader(io.StringIO(file.getvalue().decode(), newline=""))]
    for value, text in zip(values, [texts[0], *texts], strict=True):
        is_formula = text not in NUMBERS and (text.lstrip().startswith(tuple("=+-@")) or text[0] in "\t\r")
        assert value == ("'" + text if is_formula else text)
