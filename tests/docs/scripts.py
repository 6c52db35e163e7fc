"""Running the shell examples of the documents against a test's service."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests import support
from tests.docs.exemptions import replace_exempt_command

# Replaced in this order. `prelude.sh` defines the functions.
PLACEHOLDERS = {
    "heldout test RUN_ID": "heldout test $(get_untested_run_id)",
    "heldout run DATASET_ID": "HELDOUT_TOKEN=$(create_student_token) heldout run DATASET_ID",
    "RUN_ID": "$(get_latest_id runs)",
    "DATASET_ID": "$(get_latest_id datasets)",
    "OTHER_MODEL_ID": "$(get_model_id 1)",
    "MODEL_ID": "$(get_model_id 0)",
    "--user NAME": "--user student01",
}


def get_url(api):
    return str(api.base_url).rstrip("/")


def redirect_to_service(source, api):
    source = re.sub(r"(http://)?(127\.0\.0\.1|localhost):8000", get_url(api), source)
    assert "://" not in source.replace(get_url(api), ""), "An example must not call another host."
    return source


def run_script(api, directory, script, *, home=None, token="", default_studies=None):
    """Return the output. `default_studies` replace the standard set of `heldout run`."""
    for program in "curl", "jq", "make":
        support.require_program(program)
    for name in re.findall(r"heldout run (\S+)", script):
        if name in support.DOWNLOADED_DATASETS:
            support.require_dataset(name)
    script = redirect_to_service("\n".join(map(replace_exempt_command, script.splitlines())), api)
    for placeholder, command in PLACEHOLDERS.items():
        script = script.replace(placeholder, command)
    env = support.build_environment(home or directory / "home", url=get_url(api), token=token)
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    env["ROOT"] = str(support.ROOT)
    env["DEFAULT_STUDIES"] = json.dumps(default_studies) if default_studies else ""
    command = ["bash", "-c", Path(__file__).with_name("prelude.sh").read_text() + script]
    result = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr
    return result.stdout
