"""A student's own estimator on a shared data set."""

import pytest
from sklearn.linear_model import LogisticRegression

from heldout import Client, Refused
from tests.support import make_classification_frame


def test_estimator_requires_test_features_and_gets_no_withheld_column(multi_user_service):
    service, frame = multi_user_service, make_classification_frame(seed=220)
    frame = frame.assign(customer_id=frame.index + 1, code=frame.label.str[-1].astype(int))
    fields = {"model": LogisticRegression(), "studies": [{"kind": "train"}], "n_jobs": 1}
    with (
        Client(service.url, service.admin.token) as instructor,
        Client(service.url, service.create_user("estimator-owner").token) as student,
    ):
        dataset_id = instructor.upload(frame)["id"]
        instructor.share(dataset_id, target="label", users=["estimator-owner"])
        with pytest.raises(Refused, match="withholds the features of its test rows"):
            student.run(dataset_id, **fields)
        assert student.runs().empty

        instructor.share(dataset_id, test_features=True)
        with pytest.raises(Refused, match="customer_id, code, which the share withholds"):
            student.run(dataset_id, features=["a", "b", "customer_id", "code"], **fields)
        run = student.run(dataset_id, **fields)
        assert list(run.get_estimator().feature_names_in_) == [*"abcde"]
        assert run.evaluate().answer["rows"][0]["made_outside"]
        assert len(student.ledger(dataset_id)["looks"]) == 1
