"""A share hides its users' test scores on every route, until an administrator releases them."""

import json

import pytest

from heldout import Client, ServiceError
from tests.access.multi_user_service import LINEAR_STUDIES, read_all_routes, run_and_evaluate
from tests.access.test_shared_ledgers import upload_and_share
from tests.support import make_classification_frame


def are_hidden(user, run_id):
    evaluation = user.get_json(f"/v1/runs/{run_id}/test-evaluation")
    assert evaluation["scores_hidden"] == (not evaluation["rows"])
    return evaluation["scores_hidden"]


def test_no_route_shows_a_hidden_score(multi_user_service):
    admin, user = multi_user_service.admin, multi_user_service.create_user("unaware")
    dataset = upload_and_share(admin, make_classification_frame(seed=2001), hide_test_scores=True)
    ids = run_and_evaluate(user, {"dataset": dataset})
    run, model = f"/v1/runs/{ids['run_id']}", f"/v1/models/{ids['model_id']}"
    loss = admin.get_json(f"{run}/test-evaluation")["rows"][0]["test_loss"]
    later_rows = {"file": make_classification_frame(seed=2002).to_csv(index=False).encode()}

    def find_routes_with_score(api):
        responses = read_all_routes(api, ids)
        responses["scores"] = api.post(f"{model}/scores", files=later_rows).raise_for_status()
        return {
            path.rpartition("/")[2]
            for path, response in responses.items()
            if any(
                text in response.text for text in (repr(loss)[:10], f">{loss:.4f}", f'"{loss:.4f}"')
            )
        }

    expected = {"test-evaluation", "digest", "report", "card", "export", "test.finalists.csv"}
    assert expected <= find_routes_with_score(admin)
    assert find_routes_with_score(user) == set()
    evaluation = user.get_json(f"{run}/test-evaluation")
    assert {name for name, value in evaluation.items() if value} == {
        *("state", "champion", "finalists", "scores_hidden"),
    }
    assert not any(file["name"].startswith("test.") for file in user.get_json(f"{run}/artifacts"))
    assert user.get(f"{run}/artifacts/test.confusion.png").status_code == 404
    assert "hidden until" in user.get(f"{run}/report").text
    assert user.post(f"/v1/datasets/{dataset}/score-release").status_code == 403

    admin.post(f"/v1/datasets/{dataset}/score-release").raise_for_status()
    assert expected | {"scores"} <= find_routes_with_score(user)
    assert not user.get_json(f"/v1/datasets/{dataset}")["share"]["hide_test_scores"]


def test_scores_stay_hidden_after_withdrawal_and_on_a_later_share(multi_user_service):
    admin, frame = multi_user_service.admin, make_classification_frame(seed=2003)
    dataset = upload_and_share(admin, frame, hide_test_scores=True, max_looks=2)
    user = multi_user_service.create_user("late-entrant")
    path, _ = user.run({"dataset": dataset, "studies": LINEAR_STUDIES})
    admin.delete(f"/v1/datasets/{dataset}/share").raise_for_status()
    assert user.evaluate(path)["scores_hidden"]
    second_dataset = upload_and_share(admin, frame[::-1], max_looks=2)
    assert are_hidden(user, run_id := run_and_evaluate(user, {"dataset": second_dataset})["run_id"])
    assert admin.post(f"/v1/datasets/{dataset}/score-release").json() == {
        "still_hidden_from": ["late-entrant"]
    }
    assert are_hidden(user, run_id)
    admin.put(f"/v1/datasets/{second_dataset}/share", json={"hide_test_scores": False})
    assert not are_hidden(user, run_id)
    assert not are_hidden(user, path.rpartition("/")[2])


def test_release_to_one_section_leaves_the_other_hidden(multi_user_service):
    admin, frame, run_ids = multi_user_service.admin, make_classification_frame(seed=2004), []
    users = [multi_user_service.create_user(name) for name in ("monday", "friday")]
    for name, user in zip(("monday", "friday"), users, strict=True):
        dataset = upload_and_share(admin, frame, hide_test_scores=True, users=[name])
        run_ids.append(run_and_evaluate(user, {"dataset": dataset})["run_id"])
    admin.post(f"/v1/datasets/{dataset}/score-release").raise_for_status()
    assert list(map(are_hidden, users, run_ids, strict=True)) == [True, False]


def test_client_and_command_say_that_scores_are_hidden(multi_user_service, tmp_path):
    user, admin_token = multi_user_service.create_user("typist"), multi_user_service.admin.token
    make_classification_frame(seed=2005).to_csv(file := tmp_path / "data.csv", index=False)
    options = "--target", "label", "--hide-test-scores", "--test-features", "--user", "typist"
    output = multi_user_service.run_command("share", file, *options, token=admin_token)
    assert "these columns: a, b, c, d, e." in output
    with Client(multi_user_service.url, token=user.token) as client:
        run = client.run(dataset := output.split()[-1], studies=LINEAR_STUDIES, progress=False)
        output = multi_user_service.run_command("test", run.id, "--out", tmp_path, token=user.token)
        assert "hidden" in output
        assert "Once you have chosen" not in output
        with pytest.raises(ServiceError, match="hidden until"):
            run.evaluation().table()
        multi_user_service.run_command("release", dataset, token=admin_token)
        accuracy = run.evaluation().table().test_accuracy[0]
    arguments = "leaderboard", dataset, "--metric", "accuracy"
    assert "typist" in multi_user_service.run_command(*arguments, token=admin_token)
    output = multi_user_service.run_command(*arguments, "--json", token=admin_token)
    assert [row["score"] for row in json.loads(output)["rows"]] == [accuracy]
    archive = tmp_path / "reports.zip"
    multi_user_service.run_command("reports", dataset, "--out", archive, token=admin_token)
    assert f"typist-{run.id}.html".encode() in archive.read_bytes()
