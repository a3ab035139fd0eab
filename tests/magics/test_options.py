import pytest
from IPython.core.error import UsageError

from jupyter_gpu.magics.options import Parser, split
from jupyter_gpu.magics.settings import add_view_options


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--max-memory 6 gb --exact", ["--max-memory", "6gb", "--exact"]),
        ("--max-memory 80 %", ["--max-memory", "80%"]),
        ("--max-memory='6 GiB'", ["--max-memory=6 GiB"]),
        ("1, 2 ,3", ["1,2,3"]),
        (r"C:\runs\a#1.csv  # a comment", [r"C:\runs\a#1.csv"]),
        ("--view text # it's for the log", ["--view", "text"]),
        ("'run #1.csv'", ["run #1.csv"]),
    ],
)
def test_words(line, words):
    assert split(line) == words


def parse(line):
    parser = Parser("%%gpu")
    add_view_options(parser)
    return parser.parse(line)


def test_values_may_be_in_any_case():
    assert vars(parse("--view Picture --interval 5 S")) == {"view": "picture", "interval": 5}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--vie text", "'--vie' is not an option. Usage: %%gpu [--view VIEW]"),
        ("--view movie", "'movie' is not a view: use auto, chart, picture or text"),
        ("--view", "expected one argument"),
        ("--view 'text", "no closing quotation"),
        *((f"--interval {bad}", f"'{bad}' is not an interval") for bad in ("0", "nan", "inf", "x")),
    ],
)
def test_a_mistake_gets_one_line(line, words):
    with pytest.raises(UsageError) as caught:
        parse(line)
    assert words in str(caught.value)
    assert "\n" not in str(caught.value)
