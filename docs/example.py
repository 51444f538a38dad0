"""Run the README's example."""

import re
from pathlib import Path

readme = (Path(__file__).parent.parent / "README.md").read_text("utf-8")
exec(re.search(r"```python\n(.*?)```", readme, re.S)[1])
