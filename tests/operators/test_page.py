import runpy
from pathlib import Path


def test_the_page_of_operators_is_current():
    generator = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "generate_operators.py"))
    written = generator["PAGE"].read_text(encoding="utf-8")
    assert written == generator["page"](), "run `python docs/generate_operators.py`"
