from cfxlab.audit.serialization import resolve_finding_ids


def test_resolve_finding_ids_other_spellings_are_normalized():
    assert resolve_finding_ids(["f3", 1, " F3"], ["F1", "F2", "F3"]) == ["F1", "F3"]
