"""GPU images have an older Python, so the network trainer and its imports must be valid there."""

import ast
import subprocess
import sys
from pathlib import Path

LIST_IMPORTED_FILES = """
import sys
import heldout_core.models.cnn.trainer
import heldout_core.models.mlp.trainer
for name, module in sys.modules.items():
    if name.startswith("heldout_core"):
        print(module.__file__)
"""


def test_trainer_imports_parse_on_python_3_12():
    paths = subprocess.check_output([sys.executable, "-c", LIST_IMPORTED_FILES], text=True)
    assert "trainer.py" in paths
    for path in paths.splitlines():
        ast.parse(Path(path).read_text(), path, feature_version=(3, 12))
