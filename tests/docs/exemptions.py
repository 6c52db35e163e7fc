"""The code in the documents that `test_code_blocks.py` does not run, and what covers it instead."""

import re

# (document, a part of the block): the test that covers the whole block.
EXEMPT_BLOCKS = {
    ("docs/api.md", '"urn:heldout:invalid-input"'): "test_documented_error_is_the_actual_response",
    ("docs/architecture.md", "class Depths"): "test_study_kind_in_architecture_document_runs",
    ("docs/architecture.md", "class CentroidSpec"): (
        "test_new_family_needs_one_subpackage_and_one_registry_entry"
    ),
    ("docs/images.md", "heldout run photos"): "test_examples_of_the_images_document",
    ("docs/images.md", "load_model"): "test_examples_of_the_images_document",
    ("docs/images.md", "photos.zip"): "test_examples_of_the_images_document",
    ("docs/images.md", '"grid"'): "test_examples_of_the_images_document",
    # R is no dependency of the tests, which read a file in the format that it writes.
    ("docs/predictions-from-any-language.md", "MASS::lda"): (
        "test_column_names_that_r_has_mangled_match_their_classes"
    ),
    ("docs/own-model.md", ".resume("): (
        "test_interrupt_names_the_run_which_goes_on_from_its_finished_fits"
    ),
    ("docs/deployment.md", "> .env"): (
        "test_documented_env_file_gives_all_services_the_same_generated_secrets"
    ),
    ("docs/deployment.md", "[cluster]"): "test_cluster_results_match_single_machine_results",
    ("docs/deployment.md", "./client"): (
        "test_command_uses_a_service_and_its_export_predicts_as_in_the_full_install"
    ),
}

# A pattern of a shell line: the test that covers it, and a quick check that runs in its place.
# With `--help`, a command still rejects unknown options.
EXEMPT_COMMANDS = {
    r"pip install \.": ("test_installed_package_runs_the_demo", ":"),
    r"pip install --no-compile \./client": (
        "test_command_uses_a_service_and_its_export_predicts_as_in_the_full_install",
        ":",
    ),
    r"docker compose .*": ("test_compose_commands_finish_runs_after_redis_loses_its_queue", ":"),
    r"(\w+=\S+ )*heldout serve.*": (
        "test_sigint_stops_all_processes_and_restart_preserves_state",
        r"\g<0> --help",
    ),
    r"heldout run (examples/\S+).*": (
        "test_example_spec_runs_and_produces_a_report",
        r"test -f $ROOT/\1",
    ),
    r"\S+ \.venv/bin/pytest -s (\S+)": (
        "test_process_kills_do_not_lose_runs_change_results_or_repeat_evaluations",
        r"test -f $ROOT/\1",
    ),
    r"make (demo|test|lint)": (
        "test_installed_package_runs_the_demo",
        r"make --dry-run --directory $ROOT \1",
    ),
    r"chromium --headless .*": ("test_report_fits_phone_print_and_dark_theme", ":"),
    r"make bench.*": ("test_documented_benchmarks_exist", ":"),
    r"python (-m benchmarks|benchmarks/).*": ("test_documented_benchmarks_exist", ":"),
}


def is_exempt(block):
    return any(
        block.document == document and part in block.source for document, part in EXEMPT_BLOCKS
    )


def replace_exempt_command(line):
    command = re.sub(r" +# .*", "", line)
    for pattern, (_, replacement) in EXEMPT_COMMANDS.items():
        if match := re.fullmatch(pattern, command):
            return match.expand(replacement)
    return line
