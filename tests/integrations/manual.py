"""The programs of docs/integrations.md."""

import re
from pathlib import Path


def program(heading):
    page = (Path(__file__).parents[2] / "docs" / "integrations.md").read_text()
    return re.search(rf"^## {heading}\n.*?^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[1]
