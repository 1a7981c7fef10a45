import random

from common import accuracy
from tools.spreadsheet import spreadsheet_text


def test_the_tools_escape_a_cell_as_the_examples_do():
    draws = random.Random(0)
    letters = "=+-@' \t\n.01aé\udce9"
    for _ in range(5000):
        text = "".join(draws.choices(letters, k=draws.randint(0, 5)))
        assert spreadsheet_text(text) == accuracy.spreadsheet_text(text)
