import pytest

from cfxlab.errors import UserError
from cfxlab.study.study_directory import StudyDirectory, StudyInfo
from cfxlab.study.trial_store import TrialStore


def open_store(path):
    info = StudyInfo(name="s", grid=True, swept=[], objectives={}, overrides=[], study_name="s", elsewhere=False)
    return TrialStore(StudyDirectory(path), None, info)


def test_trial_store_success_after_other_process_aborted_is_kept(tmp_path):
    slow_store = open_store(tmp_path)
    failing_store = open_store(tmp_path)
    (slow_trial,) = slow_store.claim_trials(1, 2)
    (failing_trial,) = failing_store.claim_trials(1, 2)
    failing_store.finish_trial(failing_trial, {"error": "no"}, [])
    with pytest.raises(UserError):
        failing_store.abort_if_all_failed(final=True)
    slow_store.finish_trial(slow_trial, {}, [0])
    assert len(open_store(tmp_path).get_completed_trials()) == 1
